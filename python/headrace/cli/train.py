"""`headrace train`"""

import json

from headrace.options.training import TrainOptions
from headrace.training.ranks.launch import own_place
from headrace.training.running import train_with


def run(options: TrainOptions) -> None:
    summary = train_with(options)
    if options.json and own_place().rank == 0:
        print(json.dumps(summary))
