"""experiment=generate"""

from experiments.config import Config
from experiments.engines import describe, load_engine
from research.results import Row


def run(config: Config) -> list[Row]:
    """Continue `prompt`."""
    engine = load_engine(config)
    options = {"temperature": config.temperature, "top_k": config.top_k, "top_p": config.top_p, "chat": config.chat}
    [answer] = engine.generate([config.prompt], config.max_new_tokens, **options)
    return [
        {
            **describe(engine),
            **options,
            "prompt": str(config.prompt),
            "prompt_tokens": len(answer.prompt_ids),
            "new_tokens": len(answer.ids),
            "finish": answer.finish,
            "text": answer.text,
            "ids": " ".join(map(str, answer.ids)),
        }
    ]
