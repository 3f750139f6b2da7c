"""Holds one engine in a process of its own, and answers each line of JSON with a line of timings.

The first line has the options to load with. This file runs in peers' environments and against other
builds of Forerun, so it imports no other benchmark file and uses only Forerun's public API.
"""

import json
import os
import sys
import time
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder


class Clock:
    """Times one reply. It is also a streamer for transformers, which sends the prompt first."""

    def __init__(self):
        self.started, self.token_times, self._has_prompt = time.perf_counter(), [], False

    def tick(self):
        self.token_times.append(time.perf_counter())

    def put(self, tokens):
        if self._has_prompt:
            self.tick()
        self._has_prompt = True

    def end(self):
        """transformers calls this after the last token."""

    def result(self, prompt, tokens):
        self.tick()
        first, last = self.token_times[0], self.token_times[-1]
        times = {"first_token_s": first - self.started, "decode_s": last - first}
        return {"prompt_tokens": len(prompt), "tokens": tokens} | times


def load_forerun(folder, **options):
    if folder:  # an editable install's import hook would otherwise win over PYTHONPATH
        sys.meta_path.sort(key=lambda f: f not in (BuiltinImporter, FrozenImporter, PathFinder))
    import forerun

    llm = forerun.load(**options)
    files = [module.__file__ for name, module in sys.modules.items() if name.startswith("forerun.")]
    if folder and (strays := [file for file in files if not file.startswith(folder)]):
        sys.exit(f"{folder} is not a whole build: {strays[0]} was imported from elsewhere")

    def generate(prompt, **options):
        reply = llm.generate(prompt, logprobs=0, **options)
        logprobs = [entry.logprob for entry in reply.logprobs]
        return vars(reply.stats) | {"token_ids": reply.token_ids, "logprobs": logprobs}

    return generate


def load_transformers(target, draft, dtype=None, plugin=None):
    import torch
    from transformers import AutoModelForCausalLM

    # Without bf16 instructions, torch multiplies several rows far faster in f32.
    dtype = dtype or ("bfloat16" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else "float32")
    model, assistant = (
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in (target, draft)
    )
    defaults = assistant.generation_config.to_dict()
    ways = {"plain": {}, "plugin": {"custom_generate": plugin and plugin(assistant)}}

    def generate(ids, max_tokens, setting):
        options = {"max_new_tokens": max_tokens, "do_sample": False}
        options |= ways.get(setting, {"assistant_model": assistant})
        fixed = {"num_assistant_tokens": setting, "assistant_confidence_threshold": 0}
        for name, value in fixed.items():
            value = value if isinstance(setting, int) else defaults.get(name)
            setattr(assistant.generation_config, name, value)
        output = model.generate(torch.tensor([ids]), streamer=(clock := Clock()), **options)
        return clock.result(ids, output.shape[1] - len(ids))

    return generate


def load_openvino(target, draft):
    import numpy as np
    import openvino
    import openvino_genai as genai

    def scheduler():
        config = genai.SchedulerConfig()
        config.cache_size = 1
        config.enable_prefix_caching = False  # prompts come twice, for prefill and for decoding
        config.max_num_batched_tokens = 4096
        return config

    plain = genai.LLMPipeline(target, "CPU", scheduler_config=scheduler())
    drafted = genai.LLMPipeline(
        target, "CPU", draft_model=genai.draft_model(draft, "CPU"), scheduler_config=scheduler()
    )

    def generate(ids, max_tokens, setting):
        pipeline, clock = plain if setting == "plain" else drafted, Clock()
        config = pipeline.get_generation_config()
        config.max_new_tokens, config.do_sample = max_tokens, False
        if setting != "plain":
            config.num_assistant_tokens = setting

        class Streamer(genai.StreamerBase):
            def write(self, tokens):
                clock.tick()
                return genai.StreamingStatus.RUNNING

            def end(self):
                pass

        output = pipeline.generate(openvino.Tensor(np.array([ids], np.int64)), config, Streamer())
        return clock.result(ids, len(output.tokens[0]))

    return generate


if __name__ == "__main__":
    sys.path = [path for path in sys.path if path != os.path.dirname(__file__)]  # it hides packages
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print too
    run = globals()[f"load_{sys.argv[1]}"](**json.loads(sys.stdin.readline())[1])
    print("{}", file=answers, flush=True)
    for arguments, options in map(json.loads, sys.stdin):
        print(json.dumps(run(*arguments, **options)), file=answers, flush=True)
