"""The options for a new sample's context and target."""

from typing import Annotated

from typer import Option

Context = Annotated[
    list[str] | None,
    Option(metavar="TEXT", help="What precedes --text. Repeat it for each turn, oldest first."),
]
Target = Annotated[
    str | None, Option(metavar="TEXT", help="The entity or aspect that the prediction refers to.")
]
