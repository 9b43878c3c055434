"""Import the optional dependencies, which pip installs as extras of kgmsa."""

from importlib import import_module
from types import ModuleType

from kgmsa.errors import ConfigError


def import_extra(module_name: str, extra: str, feature: str) -> ModuleType:
    """Import a module that ``kgmsa[extra]`` provides.

    Args:
        module_name: The top-level module.
        extra: The extra that installs the module and its dependencies.
        feature: What requires the module, as the subject of the error message.

    Raises:
        ConfigError: If the module or one of its dependencies is not installed. An installed
            module that fails to load raises its own exception.
    """
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        package = error.name or module_name
        raise create_missing_package_error(feature, package, f"'kgmsa[{extra}]'") from error


def create_missing_package_error(feature: str, package: str, requirement: str) -> ConfigError:
    """Return the error for a ``feature`` whose ``package`` pip installs as ``requirement``."""
    return ConfigError(f"{feature} requires {package}: pip install {requirement}")
