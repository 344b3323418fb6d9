"""The figures for a Llama of four layers, against counts made from its config."""

import pytest
from support.checkpoints import TINY_LLAMA, VOCAB_SIZE

from oploom import RequestError
from oploom.inspection import inspect_model

WIDTH, MLP = TINY_LLAMA["hidden_size"], TINY_LLAMA["intermediate_size"]
KV_WIDTH = 32


def work_of(report, call, name):
    (at,) = [at for at, node in enumerate(report.nodes) if node.name == name]
    return report.calls[call].costs[at].work


def test_the_last_layer_and_the_head_count_only_the_wanted_row(report):
    qkv = 2 * WIDTH * (WIDTH + 2 * KV_WIDTH)
    assert work_of(report, 0, "model.layers.2.self_attn.q_proj").operations == 100 * qkv
    assert work_of(report, 0, "model.layers.2.mlp.gate_proj").operations == 100 * 4 * WIDTH * MLP
    assert work_of(report, 0, "model.layers.3.mlp.gate_proj").operations == 4 * WIDTH * MLP
    assert work_of(report, 0, "lm_head").operations == 2 * WIDTH * VOCAB_SIZE
    assert work_of(report, 0, "lm_head").is_int8


def test_attention_counts_the_keys_that_each_position_sees(report):
    prefill, decode = (work_of(report, call, "model.layers.0.self_attn") for call in (0, 1))
    assert prefill.operations == 4 * WIDTH * sum(range(31, 131))
    assert decode.operations == 4 * WIDTH * 131
    assert decode.bytes == 131 * report.memory.kv_cache_per_token // 4 + 2 * 4 * WIDTH
    assert not prefill.is_int8
    assert work_of(report, 1, "model.layers.3.self_attn").operations == decode.operations


def test_an_embedding_reads_only_its_rows(report):
    (at,) = [at for at, node in enumerate(report.nodes) if node.operator == "Embedding"]
    assert report.calls[1].costs[at].work.bytes == 2 * 4 * WIDTH + 4


def test_memory_agrees_with_the_runner(report, model):
    memory, runner = report.memory, model.runner
    assert memory.workspace == runner.plan.workspace_size(*runner.inputs([]))
    assert memory.workspace < memory.workspace_without_reuse
    assert memory.state == memory.kv_cache_per_token * runner.budget.pages * 64
    assert memory.packed_weights == pytest.approx(runner.weight_bytes, rel=0.1)
    assert memory.other_constants == pytest.approx(4 * VOCAB_SIZE * WIDTH, rel=0.01)


def test_layers_fold_unless_all_are_asked_for(report):
    folded, whole = report.text(), report.text(fold=False)
    assert folded.count("model.layers.*.self_attn.q_proj") == 2
    assert "model.layers.1." not in folded and "model.layers.3.mlp.down_proj" in folded
    assert all(f"model.layers.{i}.self_attn.q_proj" in whole for i in range(4))
    assert "prefill (tokens 100, sequences 1, outputs 1, past 30)" in folded


def test_the_model_is_left_as_it_was(model, limits):
    before = model.logits([5, 6, 7])
    inspect_model(model, prompt_tokens=8, rounds=1, limits=limits)
    assert model.stats().used_cache_tokens == 0
    assert (model.logits([5, 6, 7]) == before).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_tokens": 513}, "1 to 512 prompt tokens"),
        ({"past_tokens": "many"}, "past_tokens must be"),
        ({"past_tokens": 1023}, "context of 1025, but it holds 1024"),
        ({"rounds": 0}, "rounds must be"),
    ],
)
def test_bad_sizes_are_refused(model, options, message):
    with pytest.raises(RequestError, match=message):
        inspect_model(model, **options)
    assert model.stats().used_cache_tokens == 0
