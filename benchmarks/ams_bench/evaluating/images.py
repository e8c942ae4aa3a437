"""Chooses the test images for a model, at its size and with its classes."""

from dataclasses import replace

from ams_adapters.datasets.classes import are_numbers, positions
from ams_adapters.weights.ours import Weights
from ams_addon.contract.errors import UserError
from ams_addon.storage.provenance import Lineage
from ams_bench.output.progress import without_notices
from ams_bench.recipes.schema import Config
from ams_bench.runs.current import TodaysFiles
from ams_bench.runs.results import OVERLAP_THAT_BARS_A_VERDICT
from ams_bench.runs.sources import DataSource, EvaluationSource, LabelledImages


def sized_for(weights: Weights, source: DataSource, files: TodaysFiles) -> DataSource:
    """`source` at the size of the images that the model was made for."""
    shape = weights.input_shape
    if shape is not None:
        return (
            replace(source, image_size=(shape[1], shape[2])) if len(shape) == 3 else replace(source, layout="signals")
        )
    side = weights.spec.image_size  # only the longer side is known
    with without_notices():
        fits = max(files.dataset(source).input_shape[1:]) == side
    return source if fits else replace(source, image_size=side)


def with_test_share(source: DataSource, lineage: Lineage, files: TodaysFiles) -> DataSource:
    """For data that do not say which images are for testing: all, unless the model was trained on part of them."""
    whole = replace(source, test_fraction=0.0)
    dataset = files.dataset(whole)
    if not dataset.unsplit:
        return whole
    was_trained_here = lineage.has_seen(dataset.training_set().ids()).mean() > OVERLAP_THAT_BARS_A_VERDICT
    usual_share = source.test_fraction or Config.model_fields["test_fraction"].default
    return replace(source, test_fraction=usual_share if was_trained_here else 1.0)


def select_images(source: EvaluationSource, files: TodaysFiles) -> LabelledImages:
    """The source's images. Data whose classes have names that the model's lack get advice."""
    dataset = files.dataset(source.data)
    try:
        return source.select(dataset)
    except UserError as error:
        if dataset.test is not None and are_numbers(source.classes) and not are_numbers(dataset.classes):
            raise UserError(
                f"{error} Name the model's classes, in the order of its logits: --classes A,B,..."
            ) from None
        raise


def in_the_datas_order(source: EvaluationSource, files: TodaysFiles) -> tuple[EvaluationSource, list[int] | None]:
    """The source with the labels that the data have, and the model's logit for each of those if its order is another.

    Results are paired by their labelled images, so these must not depend on the model.
    """
    try:
        columns = positions(files.dataset(source.data).classes, source.classes, "The data set", "the model")
    except UserError:  # nameless labels are taken as they are, and other classes are refused later
        return source, None
    if columns == sorted(columns):
        return source, None
    columns += sorted(set(range(len(source.classes))) - set(columns))
    return replace(source, classes=tuple(source.classes[column] for column in columns)), columns
