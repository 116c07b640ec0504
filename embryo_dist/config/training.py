"""Options of `train`. The defaults are those of Payá et al."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from embryo_dist.config.evaluation import ReportOptions, check_conditions
from embryo_dist.config.schema import AbsolutePath, Location, record
from embryo_dist.config.shards import Words
from embryo_dist.config.tracking import TrackingOptions
from embryo_dist.errors import UserError

Switch = Literal["auto", "always", "never"]
Folds = Annotated[
    PositiveInt | Annotated[str, Field(pattern=r"[^\d\s.+-]")], Field(union_mode="left_to_right")
]
MOST_FOLDS = 100
UNUSED_OPTIONS = {"ce": ("temperature", "head")}
"""The options that a method has no use for, and that a sweep therefore does not search."""


def _word(value: object) -> object:
    """YAML reads a class called `true` as a Boolean."""
    return str(value).lower() if isinstance(value, bool) else value


def _one_or_several(value: object) -> object:
    return (value[0] if len(value) == 1 else value or None) if isinstance(value, list | tuple) else value


@record
class TaskOptions:
    """What is to be predicted, from what, and for whom."""

    task: Annotated[str | tuple[str, ...] | None, BeforeValidator(_one_or_several)] = None
    """The label columns to learn. One of Gardner grades parts into expansion, icm and te, or name those.
    Default: the only one, or `viability`."""
    order: Words = ()
    """TASK=BEST,...,WORST for each task whose grades are ordered. Letter grades need none."""
    numeric: Words = ()
    """The tasks that are numbers to estimate, and any covariates whose numbers look like codes or ids."""
    positive: Annotated[str | None, BeforeValidator(_word)] = None
    """The class whose probability is the score. The classes then count as having no order.
    Default: the best, if its spelling shows it (viable, good, KID+)."""
    covariates: Words = ()
    """Label columns to predict from beside the images, such as the patient's age. They may have blanks."""
    transfer: str | None = None
    """The column that names each embryo's transfer, whose embryos share the outcome in the first --task."""
    where: Words = ()
    """COLUMN=VALUE, or COLUMN=VALUE,VALUE for either: use only the embryos that meet all of these."""
    sensitivity: Annotated[float, Field(gt=0, lt=1)] | None = None
    """With two classes, set the threshold that finds this share of validation's positives.
    Default: the threshold that maximises sensitivity plus specificity."""
    hpi: float | None = None
    """Which of the shards' times to learn from. Default: the latest."""
    folds: Folds | None = None
    """Deal the training and validation patients into this many folds, or by this column's values.
    The test split stays blind."""
    fold: NonNegativeInt = 0
    """Which of the --folds validates, counted from 0."""
    nested: bool = False
    """Test on the --fold, and validate within the other folds: one of the runs of `crossval`."""
    all_patients: bool = False
    """With --nested or in `crossval`, deal the test split's patients into the folds too."""

    @property
    def tasks(self) -> tuple[str, ...]:
        return (self.task,) if isinstance(self.task, str) else self.task or ()

    @property
    def orders(self) -> dict[str, list[str]]:
        """Each task's grades, best first."""
        pairs = (order.casefold().partition("=") for order in self.order)
        return {name.strip(): [grade.strip() for grade in listed.split(",")] for name, _, listed in pairs}

    @property
    def numbers(self) -> list[str]:
        return [name.lower() for name in self.numeric]

    @property
    def numeric_tasks(self) -> list[str]:
        return [name for name in self.numbers if name not in map(str.lower, self.covariates)]

    def __post_init__(self) -> None:
        check_conditions(self.where)
        for order, grades in zip(self.order, self.orders.values(), strict=False):
            if len({*grades} - {""}) < max(len(grades), 2):
                raise UserError(f"--order {order} should be TASK=BEST,...,WORST, with each grade once.")
        if len({*self.orders, *self.numbers}) < len(self.order) + len(self.numeric):
            raise UserError("A task is named twice in --order and --numeric: name it in one of them, once.")
        count = MOST_FOLDS if isinstance(self.folds, str) else self.folds or 1
        if self.folds == 1 or self.fold >= count or count > MOST_FOLDS:
            raise UserError(
                f"--fold counts from 0 and must be below --folds, which must be 2 to {MOST_FOLDS}."
            )
        if self.nested > bool(self.folds) or self.all_patients > self.nested:
            raise UserError("--nested needs --folds, and --all-patients needs both: `crossval` sets them.")


@record
class Recipe(TaskOptions):
    """What is learnt, and how. A run folder keeps one recipe for good."""

    method: Literal["supcon", "ce", "simclr"] = "supcon"
    """What trains the encoder: supervised contrast, cross-entropy, or contrast without labels."""
    backbone: str | None = None
    """A timm name, cbr-tiny, cbr-large-wide, cbr-large-tall, a timm or transformers model on the hub
    (`facebook/dinov2-small`) or in a folder, or a file `TIMM_NAME.safetensors`. Default: resnet50.tv_in1k."""
    weights: AbsolutePath | None = None
    """A state dict (.pt, .pth, .bin or .safetensors) to load in place of the backbone's published weights."""
    pretrained: bool = True
    """Start from the backbone's published weights, not random ones. CBR networks have none."""
    init: AbsolutePath | None = None
    """Start from the encoder of this finished run, or model file."""
    head: Literal["mlp", "kmeans", "rff"] = "mlp"
    """The projection head of the contrastive methods."""
    temperature: PositiveFloat = 0.1
    """The temperature of the contrastive loss."""
    unfreeze: NonNegativeInt | Literal["all"] = "all"
    """How many of the encoder's blocks to train, counted from its output."""
    epochs: PositiveInt | None = None
    """The most passes over the training split. Default: 200, or 20 with cross-entropy."""
    patience: PositiveInt | None = None
    """Stop after this many epochs without a better validation AUC or concordance.
    Default: 30, and for a batch above 16 at least as many as make 200 steps."""
    batch_size: PositiveInt | None = None
    """Embryos in a step, over all ranks. Default: 16 a device."""
    chunk_size: PositiveInt | None = None
    """Embryos in memory at once, over all ranks. Set it below --batch-size to fit a larger batch."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """Adam, or SGD with momentum 0.9."""
    lr: PositiveFloat | None = None
    """The learning rate. Default: 1e-5 for every 16 embryos of the batch, between 1e-5 and 1e-4.
    From random weights, 1e-3."""
    batchnorm: Literal["global", "local"] = "global"
    """Take BatchNorm statistics over all ranks, or on each (faster; results then depend on --devices)."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of samples and the augmentation."""
    albumentations: dict[str, dict[str, Any] | None] | None = None
    """Your own augmentation in place of ours: albumentations transforms by name, with their arguments."""


@record
class Execution:
    """Where and how fast a recipe runs. These may change when a run resumes."""

    devices: PositiveInt | None = None
    """Ranks on each node. Default: one for each visible GPU, or one on CPU."""
    engine: Literal["ddp", "zero1", "zero2", "zero3"] = "ddp"
    """What shares the work between ranks: DDP, or a DeepSpeed ZeRO stage."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware has it."""
    compile: Switch = "auto"
    """Compile the encoder, unless it is --fused. `auto` does on a GPU, if the job is long enough."""
    fused: bool | None = None
    """In bf16 under DDP, train a bottleneck ResNet with our own Triton kernels in place of compiling it.
    Default: yes, once they have passed the self-check."""
    cuda_graph: bool = True
    """On a GPU under DDP, replay the whole step as one CUDA graph."""
    stream: Switch = "auto"
    """Read each batch from the tars. `auto` does when the split would crowd the device."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. Default: five minutes' worth."""
    stall_timeout: PositiveFloat = 240
    """End a job of several ranks when one has made no progress for this many seconds.
    Setting up, compiling and saving get 30 minutes at least."""


@record
class TrainConfig(Recipe, Execution, ReportOptions, TrackingOptions):
    data: Location
    """The shards."""
    out: AbsolutePath
    """The run folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size == 1:
            raise UserError("--batch-size must be at least 2.")
        if self.compile == "always" and self.engine != "ddp":
            raise UserError("--compile always needs --engine ddp: ZeRO runs the encoder uncompiled.")
