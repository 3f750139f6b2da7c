"""One peer, in its own environment: reads a JSON request per line and answers with its timings.

All peers get the same token ids, and decode greedily.
"""

import json
import os
import sys
import time


class Clock:
    def __init__(self):
        self.started = time.perf_counter()
        self.first_s = None

    def token(self):
        self.first_s = self.first_s or time.perf_counter() - self.started

    def result(self, tokens):
        total = time.perf_counter() - self.started
        first = self.first_s or total
        return {"tokens": tokens, "first_token_s": first, "decode_s": total - first}


def transformers_peer(target, draft):
    import torch
    from transformers import AutoModelForCausalLM

    # Without bf16 instructions, torch multiplies several rows far faster in f32.
    dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    model, assistant = (
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in (target, draft)
    )
    defaults = assistant.generation_config.to_dict()

    class Streamer(Clock):
        prompt_seen = False

        def put(self, tokens):
            if self.prompt_seen:
                self.token()
            self.prompt_seen = True

        def end(self):
            pass

    def generate(ids, max_tokens, setting):
        options = {} if setting == "plain" else {"assistant_model": assistant}
        fixed = {"num_assistant_tokens": setting, "assistant_confidence_threshold": 0}
        for name, value in fixed.items():
            value = value if isinstance(setting, int) else defaults.get(name)
            setattr(assistant.generation_config, name, value)
        streamer = Streamer()
        output = model.generate(
            torch.tensor([ids]),
            max_new_tokens=max_tokens,
            do_sample=False,
            streamer=streamer,
            **options,
        )
        return streamer.result(output.shape[1] - len(ids))

    return generate


def openvino_peer(target, draft):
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
                clock.token()
                return genai.StreamingStatus.RUNNING

            def end(self):
                pass

        output = pipeline.generate(openvino.Tensor(np.array([ids], np.int64)), config, Streamer())
        return clock.result(len(output.tokens[0]))

    return generate


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print too
    kind, *models = sys.argv[1:]
    run = {"transformers": transformers_peer, "openvino": openvino_peer}[kind](*models)
    for line in sys.stdin:
        print(json.dumps(run(**json.loads(line))), file=answers, flush=True)
