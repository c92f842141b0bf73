import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from models import HERE, python

# scripts/check-compatibility names the examples of an earlier commit.
EXAMPLES = Path(os.environ.get("ANYSHAPE_EXAMPLES", HERE / "../../examples"))


def test_the_example_embeds_parquet_files_on_a_local_ray(minilm, tmp_path):
    texts = ["A cat sleeps.", "The kitten naps.", "Shares fell sharply on Monday.", None] * 20
    (tmp_path / "texts").mkdir()
    for start in (0, 40):
        table = pa.table({"id": range(start, start + 40), "text": texts[start : start + 40]})
        pq.write_table(table, tmp_path / f"texts/{start}.parquet")
    script = """
        import os, runpy, sys
        # With this, Ray takes the loopback address without looking for another.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        from huggingface_hub.constants import HF_HOME
        os.environ["HF_HOME"] = HF_HOME
        # Without a cluster's file, Ray asks cloud metadata servers where it runs, even so.
        os.environ["HOME"] = os.path.dirname(sys.argv[2])
        with open(os.path.expanduser("~/ray_bootstrap_config.yaml"), "w") as file:
            file.write("max_workers: 0")
        import ray

        local = ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=10**8)
        assert local.address_info["node_ip_address"] == "127.0.0.1"
        sys.argv.pop(0)
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    folders = [tmp_path / "texts", tmp_path / "out"]
    flags = ["--artifact", tmp_path / "minilm.anyshape", "--workers", 2]
    python(script, EXAMPLES / "embed_parquet.py", *folders, *flags)

    table = pq.read_table(tmp_path / "out").sort_by("id")
    assert table["text"].to_pylist() == texts
    vectors = np.array(table["embedding"].to_pylist())
    np.testing.assert_allclose(vectors[4:], vectors[:-4], atol=1e-5)
    cat, kitten, shares, _ = vectors[:4]
    assert cat @ kitten > 0.5 > cat @ shares
