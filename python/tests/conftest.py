import os

import pytest

os.environ["ANYSHAPE_CACHE_DIR"] = "none"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def minilm():
    """The folder of a real model and its tokenizer. Only outside CI may the download fail."""
    from huggingface_hub import hf_hub_download

    configs = ["config", "tokenizer", "tokenizer_config", "special_tokens_map"]
    try:
        for file in ["onnx/model.onnx", *(f"{name}.json" for name in configs)]:
            path = hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"NOT TESTED: cannot download MiniLM: {error}")
    return os.path.dirname(path)
