"""What a job takes of the busiest rank. It follows the tensors that `shared.parallel` keeps alive."""

from dataclasses import dataclass, field
from functools import cached_property

from models.wan.footprint import Footprint
from shared.parallel.layout import Layout


@dataclass(frozen=True)
class SplitFootprint(Footprint):
    layout: Layout = field(default_factory=Layout)

    @cached_property
    def tokens(self) -> int:
        return -(-self.all_tokens // len(self.layout.members[-1]))

    @property
    def block_operations(self) -> int:
        """Its queries also meet the other ranks' keys."""
        return super().block_operations + 4 * self.tokens * self.transformer.dim * (self.all_tokens - self.tokens)

    @property
    def text_keys_bytes(self) -> int:
        """The second team takes the prompt in steps without guidance, so it may come to keep both."""
        return super().text_keys_bytes * self.layout.teams

    def to_denoise(self, chunk: int, lanes: int) -> int:
        config = self.transformer
        whole_rope = 8 * (self.all_tokens - self.tokens) * config.dim // config.heads
        exchange = max(self.to_exchange(chunk, len(team)) for team in self.layout.members)
        return super().to_denoise(chunk, lanes) + whole_rope + exchange

    def to_exchange(self, chunk: int, ranks: int) -> int:
        """Beyond what attention takes in one process with as many tokens."""
        if ranks == 1:
            return 0
        config, tokens = self.transformer, -(-self.all_tokens // ranks)
        row, chunk = config.dim * self.compute_bytes, min(chunk, tokens)
        if self.layout.ring:  # the piece in use and the one that is arriving, and the fp32 sum
            return 2 * min(ranks - 1, 2) * tokens * row + 4 * chunk * config.dim
        traded = -(-config.heads // ranks) * ranks * row // config.heads  # a row, for the rank with the most heads
        return max(tokens * (4 * traded - row), 2 * tokens * (traded - row) + 3 * chunk * traded)
