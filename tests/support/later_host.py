"""Stand-ins for what ComfyUI gained after 0.33, of which no whole copy can be had. They follow its behaviour."""

import dataclasses
import json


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
