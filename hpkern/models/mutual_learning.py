"""The loss of MVT-OFML's heads: the labels teach them, and they teach each other."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional as F

_TEACHERS_AND_STUDENTS = (("fusion", "resnet"), ("fusion", "transformer"), ("ensemble", "fusion"))


def distillation(teacher: Tensor, student: Tensor, temperature: float) -> Tensor:
    """T² times the batch's mean KL(softmax(teacher / T) ‖ softmax(student / T)).

    The teacher gets no gradient.
    """
    target, learnt = ((z.float() / temperature).log_softmax(1) for z in (teacher.detach(), student))
    return temperature**2 * F.kl_div(learnt, target, reduction="batchmean", log_target=True)


def mutual_losses(
    logits: Mapping[str, Tensor],
    labels: Tensor,
    temperature: float = 4.0,
    ensemble_weight: float = 0.0,
) -> dict[str, Tensor]:
    """The terms of the loss, by name. Their sum is what is minimised.

    Args:
        logits: (N, K) for each head that the model has, as `MvtOfml.heads` gives them.
        labels: (N,) class indices, or (N, K) probabilities.
        temperature: The temperature of the distillation. Cross-entropies are taken at 1.
        ensemble_weight: The weight of the ensemble's cross-entropy beside a fusion head.
            Without one the ensemble makes the prediction, and the weight is 1.
    """
    weights = {"ensemble": ensemble_weight} if "fusion" in logits else {}
    terms = {
        head: weight * F.cross_entropy(scores.float(), labels)
        for head, scores in logits.items()
        if (weight := weights.get(head, 1))
    }
    for teacher, student in _TEACHERS_AND_STUDENTS:
        if teacher in logits and student in logits:
            term = distillation(logits[teacher], logits[student], temperature)
            terms[f"{teacher} to {student}"] = term
    return terms
