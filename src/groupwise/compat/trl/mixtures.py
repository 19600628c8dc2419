"""`DatasetMixtureConfig` and `get_dataset`, with which TRL's own GRPO script loads its data."""

from dataclasses import dataclass, field
from typing import Any

from groupwise.errors import GroupwiseError, optional_package, unknown_name


@dataclass
class DatasetConfig:
    """One dataset of a mixture: the arguments of `load_dataset`, the `columns` to keep, and its `fraction`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None


@dataclass
class DatasetMixtureConfig:
    """A mixture of datasets for `get_dataset` to load.

    Args:
        datasets: each a `DatasetConfig`, or a dict of its fields: `path`, `name`, `data_dir`, `data_files`, `split`,
            the `columns` to keep, and its `fraction` of the mixture.
        streaming: streams the datasets. It rules out `fraction` and `test_split_size`.
        test_split_size: the size of a test split to hold out, as `train_test_split` takes it.
    """

    datasets: list[DatasetConfig] = field(default_factory=list)
    streaming: bool = False
    test_split_size: float | None = None

    def __post_init__(self) -> None:
        self.datasets = [_config(each) if isinstance(each, dict) else each for each in self.datasets]


def get_dataset(mixture_config: DatasetMixtureConfig) -> Any:
    """Loads and concatenates a mixture.

    Returns a `DatasetDict` with `train`, and `test` if `test_split_size` is set.
    """
    library, parts = optional_package("datasets", "datasets"), mixture_config.datasets
    fractions = [part.fraction for part in parts if part.fraction is not None]
    if not parts:
        raise GroupwiseError("The mixture has no datasets. List at least one under 'datasets'.")
    if fractions and (len(fractions) < len(parts) or min(fractions) < 0 or not any(fractions)):
        raise GroupwiseError("Give every dataset a fraction, none below 0 and one above, or give none.")
    if mixture_config.streaming and (fractions or mixture_config.test_split_size is not None):
        raise GroupwiseError("fraction and test_split_size need the datasets' lengths. Remove them, or streaming.")

    def loaded(part: DatasetConfig) -> Any:
        where = {key: getattr(part, key) for key in ("path", "name", "data_dir", "data_files", "split")}
        dataset = library.load_dataset(**where, streaming=mixture_config.streaming)
        return dataset if part.columns is None else dataset.select_columns(part.columns)

    chosen = list(map(loaded, parts))
    if fractions:  # the largest mixture in which no row comes twice
        shares = [(dataset, fraction / sum(fractions)) for dataset, fraction in zip(chosen, fractions, strict=True)]
        size = min(len(dataset) / share for dataset, share in shares if share)
        chosen = [dataset.take(round(share * size)) for dataset, share in shares]
    whole, held_out = library.concatenate_datasets(chosen), mixture_config.test_split_size
    return library.DatasetDict(train=whole) if held_out is None else whole.train_test_split(test_size=held_out)


def _config(keys: dict[str, Any]) -> DatasetConfig:
    if unknown := [key for key in keys if key not in DatasetConfig.__annotations__]:
        raise unknown_name("key of a dataset", unknown[0], DatasetConfig.__annotations__)
    return DatasetConfig(**keys)
