"""The Llama family: Llama 1 to 3, SmolLM, TinyLlama and others of the same shape."""

from oploom.models.config import Config
from oploom.models.decoder import Activation, Decoder, DecoderBuilder, Scope
from oploom.models.rope import read_rotation


class Llama:
    """A related family can subclass it, and override `architectures`, `attention` or `mlp`."""

    architectures: tuple[str, ...] = ("LlamaForCausalLM", "LLaMAForCausalLM")

    def __init__(self, config: Config) -> None:
        config.only("architectures", *([name] for name in self.architectures))
        config.only("hidden_act", "silu", "swish")
        config.only("is_causal", True)
        config.only("rope_interleaved", False)
        self.vocab_size = config.size("vocab_size")
        self.width = config.size("hidden_size")
        self.mlp_width = config.size("intermediate_size")
        self.layers = config.size("num_hidden_layers")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", self.width // self.heads)
        self.context = config.size("max_position_embeddings", 2048)
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.attention_bias = config.flag("attention_bias")
        self.mlp_bias = config.flag("mlp_bias")
        self.tied = config.flag("tie_word_embeddings")
        self.rotation = read_rotation(config, self.head_size, self.context)
        if self.heads % self.kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of {self.heads} heads")
        if config.size("sliding_window", self.context) < self.context:
            config.only("sliding_window")

    def build(self, g: DecoderBuilder) -> Decoder:
        model, embedding, head = Scope("model"), Scope("model.embed_tokens"), Scope("lm_head")
        if self.tied and "lm_head.weight" not in g.stored:
            head = embedding
        elif self.tied and "model.embed_tokens.weight" not in g.stored:
            embedding = head

        x = g.embed(embedding, self.vocab_size, self.width)
        for layer in g.layers(model / "layers", self.layers):
            x = self.layer(g, x, layer)
        h = g.rms_norm(x, model / "norm", self.eps)
        return g.finish(g.linear(h, head, self.vocab_size), self.context)

    def layer(self, g: DecoderBuilder, x: Activation, scope: Scope) -> Activation:
        h = g.rms_norm(x, scope / "input_layernorm", self.eps)
        x = x + self.attention(g, h, scope / "self_attn")
        h = g.rms_norm(x, scope / "post_attention_layernorm", self.eps)
        return x + self.mlp(g, h, scope / "mlp")

    def attention(self, g: DecoderBuilder, x: Activation, scope: Scope) -> Activation:
        def heads(name: str, count: int) -> Activation:
            projected = g.linear(x, scope / name, count * self.head_size, self.attention_bias)
            return g.split_heads(projected, self.head_size)

        q = g.rope(heads("q_proj", self.heads), self.rotation)
        k = g.rope(heads("k_proj", self.kv_heads), self.rotation)
        v = heads("v_proj", self.kv_heads)
        attended = g.merge_heads(g.attention(q, k, v, scope))
        return g.linear(attended, scope / "o_proj", self.width, self.attention_bias)

    def mlp(self, g: DecoderBuilder, x: Activation, scope: Scope) -> Activation:
        gate = g.linear(x, scope / "gate_proj", self.mlp_width, self.mlp_bias)
        up = g.linear(x, scope / "up_proj", self.mlp_width, self.mlp_bias)
        return g.linear(g.silu(gate) * up, scope / "down_proj", self.width, self.mlp_bias)
