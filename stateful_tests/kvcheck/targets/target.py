"""What the checker needs to know of a target."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from kvcheck.errors import CheckError, suggestion
from kvcheck.model.configuration import Configuration, DrawnSetting, Selection, Setup
from kvcheck.model.deployment import Flags, Model
from kvoracle import Feature, Variant

BOOLEAN = ("false", "true")
_BOOLEAN_WORDS = {"0": "false", "no": "false", "1": "true", "yes": "true"}


class Target(ABC):
    """Builds engines. It is always asked for "cuda": without a GPU, the watch emulates one."""

    layers: tuple[str, ...]
    page_sizes: tuple[int, ...] = (1, 2, 3, 4, 16)  # Searched unless others are asked for.
    option_values: Mapping[str, tuple[str, ...]] = {}
    root: Path | None = None  # Its files are named from here.
    waste_fails = False
    default_work = 1  # Multiplies the steps of a search that is given no budget.
    torch_pin = SpecifierSet()  # The releases of torch that its users run.
    adapted_layers: tuple[str, ...] = ()  # Where a missing command is the adapter's fault.
    runs_on_host = False  # The same code runs on plain CPU tensors, so it has `build_on_host`.
    rewinds = False  # An engine's whole state is in its Python objects and tensors.

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self.device = device
        self.engine_name = name  # The same for every release and checkout. A baseline goes by it.

    def page_sizes_of(self, layer: str) -> tuple[int, ...]:
        return self.page_sizes

    def why_unsupported(self, layer: str, variant: Variant, page_size: int) -> str | None:
        """None if the target has such an engine."""
        return None

    def why_options_unsupported(self, configuration: Configuration) -> str | None:
        """Why these options, each valid by itself, cannot be used in this configuration."""
        return None

    @abstractmethod
    def build(self, setup: Setup) -> Any:
        """A new engine of the setup's layer, or `StartUpRefused`. Called under the sync watch."""

    def needs_host(self, setup: Setup) -> bool:
        """Whether that engine is code for a CPU alone, which `build_on_host` must build."""
        return False

    def build_on_host(self, setup: Setup) -> Any:
        """A new engine on "cpu", to be run with no watch."""
        raise NotImplementedError

    def searched_options(
        self, layer: str, variant: Variant, page_size: int
    ) -> dict[str, tuple[str, ...]]:
        """The options that apply, each with the values to search unless one is chosen."""
        return {}

    def dependent_options(self, options: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
        """More options to search, given the values in `options`. A trace may omit them."""
        return {}

    def check_option(self, name: str, value: str) -> str:
        """The value as the target spells it."""
        if name not in self.option_values:
            known = ", ".join(self.option_values) or "none"
            hint = suggestion(name, self.option_values) or f" (it has: {known})"
            raise CheckError(f"{self.name} has no option {name!r}{hint}")
        values = self.option_values[name]
        spelling = {known.lower(): known for known in values}.get(value.lower(), value.lower())
        if values == BOOLEAN:
            spelling = _BOOLEAN_WORDS.get(spelling, spelling)
        if spelling not in values and len(values) == 1:
            raise CheckError(f"{self.name} has only {name}={values[0]}, not {value!r}")
        if spelling not in values:
            raise CheckError(f"option {name} must be one of {', '.join(values)}, not {value!r}")
        return spelling

    def drawn_settings(self, configuration: Configuration) -> tuple[DrawnSetting, ...]:
        """Options that are too many to search one by one, so that each sequence draws its own."""
        return ()

    def deployed(self, model: Model, flags: Flags) -> tuple[Selection, list[str]]:
        """What such a server runs, and the flags that have no bearing on it."""
        raise CheckError(f"--model is for SGLang and vLLM, and not for {self.name}")

    def features(self, configuration: Configuration) -> tuple[Feature, ...]:
        """Those that such an engine can be built with."""
        return ()

    def rare_features(self, configuration: Configuration) -> tuple[Feature, ...]:
        """Those of them that few sequences draw, where none is named."""
        return ()

    def checks_contracts(self, configuration: Configuration) -> bool:
        """Whether its engines report broken contracts, so that breaking them is a fair test."""
        return False

    def step_cost(self, configuration: Configuration) -> float:
        """How slow a step is, against 1 for most. The search shares out its steps by this."""
        return 1.0

    def merging_ignores(self, layer: str) -> list[str]:
        """The state that neither a snapshot nor an engine's fingerprint shows."""
        return [
            "the order of free pages",
            "all state of the target's that a snapshot does not show",
        ]

    def details(self) -> dict[str, Any]:
        """For the report: whatever a reader must know to judge what was really run.

        It is asked for again as the search goes on, and lists are united over all processes.
        """
        return {}
