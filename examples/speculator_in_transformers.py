"""Runs one prompt in transformers with and without an MLPSpeculator, and prints texts and times.

forerun train mlp --model HuggingFaceTB/SmolLM2-360M-Instruct --out head --minutes 10
python examples/speculator_in_transformers.py HuggingFaceTB/SmolLM2-360M-Instruct head
"""

import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun.hf

if len(sys.argv) != 3:
    sys.exit(__doc__)
name, head = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
forerun.hf.enable(model)  # the one added line
messages = [{"role": "user", "content": "Give me a recipe for pancakes."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
options = {"do_sample": False, "temperature": None, "output_hidden_states": True}
options |= {"stop_strings": ["Enjoy"], "tokenizer": tokenizer}
speculating = {"assistant_model": forerun.hf.load_head(head).to(model.device).eval()}

for title, extra in (("Plain", {}), ("With the speculator", speculating)):
    model.generate(**inputs, max_new_tokens=4, **options, **extra)  # warms up
    started = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=80, **options, **extra)
    print(f"{title}: {time.perf_counter() - started:.2f} s")
    print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True), "\n")
