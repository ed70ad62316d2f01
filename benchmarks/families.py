"""Linear attention, at Qwen3.5-0.8B's shape with random weights, beside llama.cpp and PEFT."""

import os
from argparse import Namespace
from functools import cached_property

import compare
from serving import Bench, options_parser, run_works
from shapes import write_model


class FamilyBench(Bench):
    @cached_property
    def model(self):
        model = self.folder / "linear"
        if not model.exists():
            write_model("Qwen3.5-0.8B", model, architectures=["Qwen3_5ForCausalLM"])
            self.peer.convert_by_itself(model, self.folder)
            os.sync()
        return model

    def lora(self):
        options = Namespace(model=self.model, rounds=1, steps=self.options.rounds)
        compare.Bench(options, self.folder).lora(batch=1, compiles=self.options.compile)


if __name__ == "__main__":
    WORKS = ["prefill", "decode", "lora"]
    parser = options_parser(__doc__, WORKS, 3, 5)
    parser.add_argument("--compile", action="store_true", help="also time PEFT with torch.compile")
    run_works(FamilyBench, WORKS, parser)
