"""Qwen3 is Llama with an RMSNorm on each head of the queries and keys."""

import oploom
from oploom.models import Llama


class Qwen3(Llama):
    architectures = ("Qwen3ForCausalLM",)

    def __init__(self, config):
        super().__init__(config)
        # A field that would change the maths is implemented or refused, never ignored.
        config.only("use_sliding_window", False)
        config.only("layer_types", ["full_attention"] * self.layers)

    def attention(self, g, x, scope):
        def heads(name, count):
            projected = g.linear(x, scope / name, count * self.head_size, self.attention_bias)
            return g.split_heads(projected, self.head_size)

        q = g.rms_norm(heads("q_proj", self.heads), scope / "q_norm", self.eps)
        k = g.rms_norm(heads("k_proj", self.kv_heads), scope / "k_norm", self.eps)
        v = heads("v_proj", self.kv_heads)
        attended = g.attention(g.rope(q, self.rotation), g.rope(k, self.rotation), v, scope)
        return g.linear(g.merge_heads(attended), scope / "o_proj", self.width, self.attention_bias)


def register():
    oploom.register_model("qwen3", Qwen3)
