"""The Wan family. `config`, `files` and `names` import no torch, so that a dry run can use them."""
