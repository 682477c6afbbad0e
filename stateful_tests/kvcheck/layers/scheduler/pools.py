"""The sizes of a sequence's pools, its window and its features."""

from kvcheck.lockstep.choices import Choices
from kvcheck.model.configuration import Configuration
from kvoracle import Feature, Geometry, Variant

_SPARE_PAGES = (3, 4, 5, 6, 8, 12)
_SPARE_SLOTS = (8, 16, 24, 40, 64)
_ODDS = {Feature.MAMBA: 3, Feature.TRANSFER: 3}  # With these, far fewer prompts find a prefix.
_RARE_ODDS = 4  # One sequence in so many draws from the rare features, unless some are named.
_LONGEST_CHUNK = 8192
_SERVED_WINDOWS = (128, 512, 1023, 4096)


def draw_geometry(configuration: Configuration, choices: Choices) -> Geometry:
    """The pools hold a few requests, so that decoding runs out of room."""
    size, sizes = configuration.page_size, configuration.sizes
    window = swa_pages = 0
    if configuration.variant is not Variant.SINGLE:
        whole_pages = choices.between(1, 8) if size == 1 else choices.one_of((0, 1, 1, 2, 3))
        window = whole_pages * size + choices.one_of((choices.below(size), 0, size - 1)) or size
        window = sizes.window or (choices.one_of(_SERVED_WINDOWS) if sizes.is_large else window)
    window_pages = -(-window // size)
    spare = choices.one_of(_SPARE_PAGES) + choices.one_of(_SPARE_SLOTS) // size
    if sizes.chunk and choices.one_in(2):  # Or no prompt would be long enough to be cut.
        spare += choices.between(1, 2) * min(sizes.chunk, _LONGEST_CHUNK) // size
    tight = window_pages + spare
    pages = sizes.pages or tight
    if configuration.variant is Variant.HYBRID:
        if not sizes.is_large and choices.one_in(2):  # The SWA pool alone is the tight one.
            pages, swa_pages = sizes.pages or tight * choices.between(2, 3), tight
        else:
            least = min(window_pages + 2, pages)
            barely = least + choices.below(3)  # One request can outgrow it.
            swa_pages = choices.one_of((pages, choices.between(least, pages), barely))
        swa_pages = sizes.swa_pages or min(swa_pages, pages)
    features = configuration.features
    if not configuration.forces_features:
        usual = [f for f in features if f not in configuration.rare_features]
        features = tuple(f for f in usual if choices.one_in(_ODDS.get(f, 2)))
        if configuration.rare_features and choices.one_in(
            2 if configuration.sure_features else _RARE_ODDS
        ):
            features += tuple(f for f in configuration.rare_features if choices.one_in(3))
        features += configuration.sure_features
    if Feature.MAMBA in features and not sizes.pages:  # States take pages too.
        pages += choices.between(2, 14)
    flags = {feature.value: True for feature in features if feature is not Feature.HOST}
    host_pages = host_swa_pages = 0
    if Feature.HOST in features:
        # A small one is soon full of pages that running requests have locked.
        host_pages = choices.one_of((2 * pages, pages + 1, 4 * pages, max(2, pages // 3)))
        host_swa_pages = -(-host_pages * swa_pages // pages)
    return Geometry(
        configuration.variant, size, pages, swa_pages, window, host_pages, host_swa_pages, **flags
    )
