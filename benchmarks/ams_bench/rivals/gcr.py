"""Gradient coreset replay (Tiwari et al., 2022)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ams_addon.contract.errors import UserError
from ams_addon.contract.logits import predict_in_chunks
from ams_addon.contract.options import Count, Natural, NonNegative
from ams_addon.isolation import eval_mode
from ams_addon.storage.checkpoint import WRITE_ONCE
from ams_addon.training import Batch, Result, Traits
from ams_bench.rivals.reservoir import Examples, Reservoir, default_capacity, draw, examples_of, join, select
from ams_bench.rivals.stages import StagedPart

_RIDGE = 0.5


def match_gradient(errors: Tensor, features: Tensor, picks: int) -> tuple[list[int], Tensor]:
    """Non-negative orthogonal matching pursuit: rows, and weights, whose gradients add up to the total gradient.

    Row i's last-layer gradient is the outer product of `errors[i]` and `features[i]`, which is never built.
    """
    device = errors.device
    errors = errors.cpu().double()  # Apple's GPU has no float64, and any other would wait on each pick
    features = features.cpu().double()

    def products(gradient: Tensor) -> Tensor:
        return ((errors @ gradient) * features).sum(1)

    total = errors.T @ features
    products_with_total = products(total)
    residual = total
    chosen: list[int] = []
    weights = errors.new_zeros(0)
    for _ in range(picks):
        best = int(products(residual).argmax())
        if best in chosen:
            break
        chosen.append(best)
        while chosen:
            gram = (errors[chosen] @ errors[chosen].T) * (features[chosen] @ features[chosen].T)
            gram.diagonal().add_(_RIDGE)
            weights = torch.linalg.solve(gram, products_with_total[chosen])
            if weights.min() >= 0:
                break
            del chosen[int(weights.argmin())]
        weights = weights[: len(chosen)]
        residual = total - (errors[chosen] * weights[:, None]).T @ features[chosen]
    return chosen, weights.float().to(device)


@dataclass(eq=False)
class GradientCoresetReplay(StagedPart, key="gcr"):
    """Replays a weighted coreset of correctly classified examples, chosen so as to keep each stage's gradient.

    Pursuit makes at most `picks` choices per class and stage; the rest of the budget is filled at random.
    """

    capacity: Count | None = None
    logit_weight: NonNegative = 0.1
    label_weight: NonNegative = 0.5
    picks: Natural = 50

    traits = Traits(passes=6, staged=True)

    def setup(self) -> None:
        """Start the first stage's candidates, and find the last layer."""
        self._capacity = self.capacity or default_capacity(self.step)
        self.coreset: Examples = {}
        self.finished_stages = 0
        self.past_count = 0
        self.candidates = self._new_candidates()
        linear_layers = [module for module in self.step.model.modules() if isinstance(module, nn.Linear)]
        if not linear_layers:
            raise UserError("GCR needs a model whose last layer is linear.")
        self._last_layer = linear_layers[-1]

    def prepare(self, batch: Batch) -> None:
        """Draw two batches to replay, from the candidates and the coreset in proportion to what each has seen."""
        if len(self.candidates) + len(self.coreset.get("y", ())) < 2:
            return
        fresh = round(self.step.batch_size * self.candidates.seen / (self.candidates.seen + self.past_count))
        for purpose in ("logits", "labels"):
            pieces = [self.candidates.sample(fresh)] if len(self.candidates) else []
            if self.coreset:
                pieces.append(draw(self.coreset, len(self.coreset["y"]), self.step.batch_size - fresh))
            batch.extras.update({f"gcr_{purpose}_{name}": tensor for name, tensor in join(pieces).items()})

    def edit_loss(self, result: Result) -> None:
        """Add the distance from the stored logits on one batch, and the cross-entropy on the other."""
        batch = result.batch
        if "gcr_logits_x" not in batch.extras:
            return
        first, second = (self.step.engine(batch[name].float()) for name in ("gcr_logits_x", "gcr_labels_x"))
        distances = (first - batch["gcr_logits_z"]).square().mean(1)
        losses = F.cross_entropy(second, batch["gcr_labels_y"], reduction="none")
        result.terms["gcr"] = self.logit_weight * _weighted_mean(distances, batch["gcr_logits_weight"])
        result.terms["gcr"] += self.label_weight * _weighted_mean(losses, batch["gcr_labels_weight"])

    def commit(self, result: Result) -> None:
        """Offer the examples that the model got right as candidates."""
        examples = examples_of(result)
        ones = torch.ones_like(examples["y"])
        examples |= {"weight": ones.float(), "stage": ones * self.finished_stages}
        is_correct = examples["z"].argmax(1) == examples["y"]
        self.candidates.offer(select(examples, is_correct.nonzero()[:, 0]))  # a mask would be read once for each field

    def end_epoch(self) -> None:
        """At a stage's end, share the capacity between it and the earlier ones."""
        if not self.ends_a_stage() or not len(self.candidates):
            return
        generator = torch.Generator().manual_seed(self.step.seed + self.step.epoch)
        share = self._capacity // (self.finished_stages + 1)
        earlier = (select(self.coreset, self.coreset["stage"] == stage) for stage in range(self.finished_stages))
        kept = [self._reduce(examples, share, generator) for examples in earlier]
        room = self._capacity - sum(len(examples["y"]) for examples in kept)
        self.coreset = join([*kept, self._reduce(self.candidates.contents(), room, generator)])
        self.finished_stages += 1
        self.past_count += self.candidates.seen
        self.candidates = self._new_candidates()

    def state_dict(self) -> dict[str, Any]:
        """The candidates, and the coreset, which is written once a stage."""
        counts = {"finished_stages": self.finished_stages, "past_count": self.past_count}
        return self.candidates.state_dict() | counts | {WRITE_ONCE: {f"gcr-{self.finished_stages}": self.coreset}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""
        self.finished_stages = state["finished_stages"]
        self.past_count = state["past_count"]
        (coreset,) = state[WRITE_ONCE].values()
        self.coreset = {name: tensor.to(self.step.device) for name, tensor in coreset.items()}
        self.candidates = self._new_candidates()
        self.candidates.load_state_dict(state, self.step.device)

    def _new_candidates(self) -> Reservoir:
        return Reservoir(self._capacity, self.step.seed + self.finished_stages)

    def _reduce(self, examples: Examples, budget: int, generator: torch.Generator) -> Examples:
        if len(examples["y"]) <= budget:
            return examples
        errors, features = self._gradient_factors(examples)
        classes, counts = examples["y"].unique(return_counts=True)
        limits = (counts.cumsum(0) * budget // counts.sum()).diff(prepend=counts.new_zeros(1))  # these add up exactly
        pieces = []
        for label, limit in zip(classes.tolist(), limits.tolist(), strict=True):
            rows = (examples["y"] == label).nonzero()[:, 0]
            chosen, weights = match_gradient(errors[rows], features[rows], min(limit, self.picks))
            taken = set(chosen)
            spare = [row for row in torch.randperm(len(rows), generator=generator).tolist() if row not in taken]
            piece = select(examples, rows[(chosen + spare)[:limit]])
            pieces.append(piece | {"weight": F.pad(weights, (0, limit - len(chosen)), value=1.0)})
        return join(pieces)

    def _gradient_factors(self, examples: Examples) -> tuple[Tensor, Tensor]:
        model = self.step.model
        features: list[Tensor] = []
        noting_features = self._last_layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
        with eval_mode(model), noting_features:
            logits = predict_in_chunks(lambda x: model(x.float()), examples["x"], self.step.batch_size)
        classes = logits.shape[1]
        errors = self.label_weight * (logits.softmax(1) - F.one_hot(examples["y"], classes))
        errors += self.logit_weight * 2 / classes * (logits - examples["z"])
        return errors * examples["weight"][:, None], F.pad(torch.cat(features), (0, 1), value=1.0)


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum()
