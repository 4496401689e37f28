import pytest
import torch
from checkpoints import save_with_tokenizer, tiny_llama, write_text


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A Llama with a tokenizer, a text to calibrate on, and one to judge by."""
    home = tmp_path_factory.mktemp("calibration")
    model = tiny_llama(torch.float32, num_hidden_layers=2, max_position_embeddings=64)
    save_with_tokenizer(model, home / "model")
    write_text(home / "text", 64 * 40)
    write_text(home / "other", 64 * 6 + 5, seed=1)
    return home
