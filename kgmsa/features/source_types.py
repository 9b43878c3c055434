"""The modalities of each file field. Dataset readers use this without importing torch."""

from kgmsa.schema import AUDIO, IMAGES, SOUND, TEXT, VIDEO, VISION

#: The source types that are not recorded in a recipe.
PRECOMPUTED, SPEECH = "precomputed features", "speech"
#: The modalities that each file field of a record can provide, and the source type of each.
#: An earlier field takes precedence over a later one.
SOURCE_TYPES = {
    "audio_features": {AUDIO: PRECOMPUTED},
    "vision_features": {VISION: PRECOMPUTED},
    "sound": {TEXT: SPEECH, AUDIO: SOUND},
    "image": {VISION: IMAGES},
    "video": {TEXT: SPEECH, AUDIO: SOUND, VISION: VIDEO},
}
