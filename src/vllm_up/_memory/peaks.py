"""What a batch takes at its peak, by the trial runs that the plugin has measured."""

from collections.abc import Mapping
from dataclasses import dataclass

from vllm_up._hook.vllm_up_plugin.batches import LEAST_SEQS, LEAST_TOKENS
from vllm_up._units import GIB


@dataclass(frozen=True)
class Peaks:
    """Tokens take activations in the layers, and sequences take logits in the sampler.

    The two come one after the other, so the smaller adds only a part of itself to the larger.
    """

    least_bytes: float
    token_bytes: float
    seq_bytes: float
    overlap: float

    def of_tokens(self, tokens: int) -> float:
        return max(0, tokens - LEAST_TOKENS) * self.token_bytes

    def of_seqs(self, seqs: int) -> float:
        return max(0, seqs - LEAST_SEQS) * self.seq_bytes

    def total(self, tokens: int, seqs: int) -> float:
        smaller, larger = sorted((self.of_tokens(tokens), self.of_seqs(seqs)))
        return self.least_bytes + larger + self.overlap * smaller


def read_peaks(figures: Mapping[str, float]) -> Peaks | None:
    names = ("least_peak_gib", "tokens_peak_gib", "seqs_peak_gib", "both_peak_gib")
    if not figures.keys() >= {*names, "trial_tokens", "trial_seqs"}:
        return None
    least = figures[names[0]] * GIB
    of_tokens, of_seqs, of_both = (max(0, figures[name] * GIB - least) for name in names[1:])
    smaller, larger = sorted((of_tokens, of_seqs))
    return Peaks(
        least,
        of_tokens / max(1, figures["trial_tokens"] - LEAST_TOKENS),
        of_seqs / max(1, figures["trial_seqs"] - LEAST_SEQS),
        min(1, max(0, of_both - larger) / smaller) if smaller else 1,
    )
