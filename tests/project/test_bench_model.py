"""tools/bench_model.py, on a model too small for its figures to mean anything."""

import pytest

pytest.importorskip("transformers")

import bench_model


def test_a_seeded_model_is_timed_in_each_way(monkeypatch, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    monkeypatch.setitem(bench_model.FAMILIES, "llama", sizes)
    counts = [f"--{name}=2" for name in ("tokens", "steps", "replayed", "rounds")]
    bench_model.main(bench_model.parse(["llama", "--vocabulary=64", "--layers=1", *counts]))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == ["prefill", "one", "replay"]
    assert all(float(row[-2]) > 0 for row in rows)


def test_a_count_of_zero_is_refused(capsys):
    with pytest.raises(SystemExit):
        bench_model.parse(["llama", "--steps=0"])
    assert "--steps must be at least 1" in capsys.readouterr().err
