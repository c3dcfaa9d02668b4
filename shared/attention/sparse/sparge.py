"""SpargeAttn (arXiv 2502.18137) in its top-k form: each block of queries keeps its best runs of 128 keys."""

from torch import Tensor

from shared.attention.sparse.method import Attend, Method, best_blocks, sum_pairs


class Sparge(Method):
    """Merges adjacent key blocks in twos, scores each by its mean key, and keeps the top k."""

    def prepare(self, k: Tensor, v: Tensor) -> Attend:
        blocks = len(self.sizes)
        keys, k_means, _ = self.quantised(k, v)
        k_means = sum_pairs(k_means * self.sizes[:, None]) / sum_pairs(self.sizes[:, None])
        count = max(int(round(self.sparsity.density * k_means.shape[2], 6)), 1)

        def attend(q: Tensor, offset: int) -> Tensor:
            chosen = best_blocks(self.means(q, offset) @ k_means.mT, count)
            return self.attend_chosen(q, keys, chosen.repeat_interleave(2, 3)[..., :blocks])

        return attend
