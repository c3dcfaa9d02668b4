import os

import pytest

pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["cpu"] if INTERPRETED else [pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The card, or the CPU when `test_without_a_card` runs these tests in Triton's interpreter."""
    return request.param


@pytest.fixture(autouse=INTERPRETED)
def loop_bounds_work_under_new_numpy(monkeypatch):
    """Triton 3.6's interpreter calls int() on one-element arrays, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patched)
