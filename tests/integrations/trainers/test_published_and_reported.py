"""A run under the Trainer publishes its rounds, and the commands read what it records."""

import pytest
import torch
from safetensors.torch import load_file

from diloco_sparse import Follower, MismatchError

pytestmark = pytest.mark.process

KEY = bytes(range(32))


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stopped_run_publishes_its_last_round_sealed(islands, tmp_path, lora):
    options = {"bucket": True, "lora": lora, "max_steps": 10, "eval_strategy": "no"}
    options["diloco"] = {"publish": "store", "key": KEY}
    islands(tmp_path, stop=4, **options)
    follower = Follower(tmp_path / "store", served := tmp_path / "served", key=KEY)
    assert follower.update().step == 1
    islands(tmp_path, resume=True, **options)
    assert follower.update().step == 3
    (saved,) = tmp_path.glob("west/final/*.safetensors")
    expected = {name: tensor.bfloat16() for name, tensor in load_file(saved).items()}
    torch.testing.assert_close(load_file(served / saved.name), expected, rtol=0, atol=0)
    assert (served / "tokenizer.json").exists()
    with pytest.raises(MismatchError, match="wrong key"):
        Follower(tmp_path / "store", tmp_path / "other", key=bytes(32)).update()
