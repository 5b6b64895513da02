"""Stand-ins for what ComfyUI gained after 0.33, of which no whole copy can be had. They follow its behaviour."""

import dataclasses
import json

import torch
import torch.nn.functional as F


@dataclasses.dataclass
class ModelState:
    metadata: dict = dataclasses.field(default_factory=dict)
    tensors: dict = dataclasses.field(default_factory=dict)

    def copy(self):
        """Through JSON, as when it is saved and opened again."""
        return ModelState(json.loads(json.dumps(self.metadata)), dict(self.tensors))


def generate_text(clip, prompt, count, state=None, keyword="state", template=True, system_prompt="", **inputs):
    """Generate Text, greedy. Gives the reply, whether the prompt had opened a thought, and the next state."""
    state = (state or ModelState()).copy()
    inputs = {"image": None, "video": None, "audio": None, "thinking": False, "min_length": 1} | inputs
    opens = template and not state.metadata
    tokens = clip.tokenize(prompt, skip_template=not template, system_prompt=system_prompt if opens else "", **inputs)
    reply = clip.decode(clip.generate(tokens, do_sample=False, max_length=count, mtp=True, **{keyword: state}))
    rows = next(iter(tokens.values()))
    ending = clip.decode([token for token, _ in rows[-1][-4:]])
    return reply, ending.rstrip().endswith("<think>"), state


def may_join(weights):
    """Whether `cat_gathered` would: only the number of rows may differ among the fields that are not tensors."""

    def fields(weight):
        described = weight.__tensor_flatten__()[1]
        return described["layout_cls"], described["non_tensor_fields"] | {"orig_shape": weight.shape[1:]}

    return all(fields(weight) == fields(weights[0]) for weight in weights)


def linear_input_act(layer, x, activation):
    """Skips the forward of a layer that does not object."""
    assert activation == "gelu_tanh"
    x = F.gelu(x, approximate="tanh")
    return layer(x) if getattr(layer, "comfy_force_forward", False) else F.linear(x, layer.weight, layer.bias)


def annotate(weights, path):
    for tensor in weights.values():
        tensor.untyped_storage()._comfy_source_path = path


def sources(weights):
    return {getattr(tensor.untyped_storage(), "_comfy_source_path", None) for tensor in weights.values()} - {None}


class AttentionChoice(torch.nn.Module):
    """Takes JSON from the bytes of a tensor, and has no parameter for it."""

    config = None

    def _load_from_state_dict(self, weights, prefix, *rest):
        if f"{prefix}config" in weights:
            self.config = json.loads(weights.pop(f"{prefix}config").numpy().tobytes())
        super()._load_from_state_dict(weights, prefix, *rest)
