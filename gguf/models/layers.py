"""A decoder as data: what each layer computes, and the tensors that it takes for that."""

from dataclasses import dataclass

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
SIDE_TABLE, SIDE_PROJECTION = "per_layer_token_embd.weight", "per_layer_model_proj.weight"
Shapes = dict[str, tuple[int, ...]]
Groups = dict[str, Shapes]  # by role, the matrices that read the same input


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one inverse frequency for each rotated pair, with all scaling folded in
    gain: float = 1.0  # multiplies cos and sin
    interleaved: bool = False  # adjacent pairs, for which the converter shuffles the rows of q and k; otherwise halves
    axes: tuple[int, ...] = ()  # for each pair, whether it turns with an image's time, row or column


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    qk_norm: bool = False
    bias: bool = False  # whether q, k and v must have one
    gated: bool = False  # each head's query rows in attn_q are followed by as many gate rows
    window: int = 0  # the tokens that one sees, itself among them; 0 is all
    whole_images: bool = False  # whether an image's tokens also see its later ones
    sharpness: float = 1.0  # multiplies the scores, beyond one over the root of the head size; it needs `qk_norm`
    value_norm: bool = False  # without weights
    keys_as_values: bool = False
    source: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    def groups(self, width: int) -> Groups:
        inner, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        rows = {"attn_q": 2 * inner if self.gated else inner}
        if self.source is None:
            rows |= {"attn_k": kv} if self.keys_as_values else {"attn_k": kv, "attn_v": kv}
        return {"inputs": {name: (n, width) for name, n in rows.items()}, "output": {"attn_output": (width, inner)}}

    def vectors(self, width: int) -> Shapes:
        biases = {f"{name}.bias": shape[:1] for name, shape in self.groups(width)["inputs"].items() if self.bias}
        normed = ("qk" if self.source is None else "q") * self.qk_norm
        return biases | {f"attn_{part}_norm.weight": (self.head_size,) for part in normed}


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def groups(self, width: int) -> Groups:
        heads, values = self.value_heads, self.value_heads * self.value_size
        rows = {"attn_qkv": self.channels, "attn_gate": values, "ssm_alpha": heads, "ssm_beta": heads}
        return {"inputs": {name: (n, width) for name, n in rows.items()}, "output": {"ssm_out": (width, values)}}

    def vectors(self, width: int) -> Shapes:
        return {
            "ssm_conv1d.weight": (self.channels, self.conv_taps),
            "ssm_a": (self.value_heads,),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_norm.weight": (self.value_size,),
        }


@dataclass(frozen=True)
class Gated:
    width: int
    gelu: bool = False  # in its tanh form; otherwise SiLU

    def groups(self, width: int, suffix: str = "") -> Groups:
        inputs: Shapes = {f"ffn_{part}{suffix}": (self.width, width) for part in ("gate", "up")}
        return {"ffn": inputs, "down": {f"ffn_down{suffix}": (width, self.width)}}


@dataclass(frozen=True)
class Experts:
    """A token takes those with the highest scores, and weighs them by the softmax of those scores alone."""

    count: int
    chosen: int
    width: int
    shared: Gated | None = None  # which every token takes, times the sigmoid of one more score

    def groups(self, width: int) -> Groups:
        groups: Groups = {"router": {"ffn_gate_inp": (self.count, width)}}
        for part in ("gate", "up", "down"):
            shape = (width, self.width) if part == "down" else (self.width, width)
            groups[f"{part} experts"] = {f"ffn_{part}_exps": (self.count, *shape)}
        if self.shared is None:
            return groups
        groups["router"]["ffn_gate_inp_shexp"] = (width,)
        return groups | self.shared.groups(width, "_shexp")


@dataclass(frozen=True)
class LayerSpec:
    mixer: Attention | DeltaNet
    mlp: Gated | Experts
    mlp_norm: str = "ffn_norm"
    post_norms: bool = False  # on each branch, before it joins the stream
    side_width: int = 0  # of the layer's own embedding of the token, which a third branch takes in
    scaled: bool = False  # whether it ends by multiplying the stream by a number

    def groups(self, width: int) -> Groups:
        groups = self.mixer.groups(width) | self.mlp.groups(width)
        if side := self.side_width:
            groups |= {"side gate": {"inp_gate": (side, width)}, "side": {"proj": (width, side)}}
        return groups

    def shapes(self, width: int) -> Shapes:
        norms = ["attn_norm", self.mlp_norm, *["post_attention_norm", "post_ffw_norm"] * self.post_norms]
        return {
            **{f"{name}.weight": shape for group in self.groups(width).values() for name, shape in group.items()},
            **{f"{name}.weight": (width,) for name in norms + ["post_norm"] * bool(self.side_width)},
            **self.mixer.vectors(width),
            **({"layer_output_scale.weight": (1,)} if self.scaled else {}),
        }


@dataclass(frozen=True)
class DecoderConfig:
    architecture: str
    width: int
    vocabulary: int
    context: int
    eps: float
    layers: tuple[LayerSpec, ...]  # without any draft layer for multi-token prediction
    tied: bool  # the embedding is also the head
    embedding_scale: float = 1.0
    logit_cap: float = 0.0  # logits become cap * tanh(logits / cap)

    @property
    def attention(self) -> Attention:
        """The first layer's that has any."""
        return next(layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention))

    @property
    def delta(self) -> DeltaNet | None:
        return next((layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNet)), None)

    @property
    def side_width(self) -> int:
        return self.layers[0].side_width


def tensor_shapes(config: DecoderConfig) -> Shapes:
    """Every required tensor by its GGUF name, in PyTorch order."""
    width, table = config.width, (config.vocabulary, config.width)
    shapes: Shapes = {EMBEDDING: table, "output_norm.weight": (width,)}
    if not config.tied:
        shapes[HEAD] = table
    if sides := config.side_width * len(config.layers):
        shapes |= {SIDE_TABLE: (config.vocabulary, sides), SIDE_PROJECTION: (sides, width)}
        shapes["per_layer_proj_norm.weight"] = (config.side_width,)
    for index, layer in enumerate(config.layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.shapes(width).items()}
    return shapes
