"""Run inputs through an encoder, and reply with what a route makes of their vectors."""

from collections.abc import Callable

import numpy as np

from ....engine.protocol import Request
from ... import metrics
from ...record import RequestRecord
from ...reply.transport import WholeReply
from ...request.fields import Json
from ...served import ServedModel
from ...submission import Submission, failure


def reply_from_vectors(
    model: ServedModel, record: RequestRecord, inputs: list[list[int]], describe: Callable[[np.ndarray], Json]
) -> WholeReply:
    """`describe` turns the vectors into the route's own fields. The model's name and the usage are added to those."""
    model.check_queue_room(len(inputs))

    async def produce() -> Json:
        vectors = await compute_vectors(model, inputs, record.tenant)
        num_tokens = sum(len(tokens) for tokens in inputs)
        record.log_fields["prompt_tokens"] = num_tokens
        metrics.PROMPT_TOKENS.labels(model.name).inc(num_tokens)
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        return describe(vectors) | {"model": model.name, "usage": usage}

    return WholeReply(produce)


async def compute_vectors(model: ServedModel, inputs: list[list[int]], tenant: int) -> np.ndarray:
    """Returns float32 [input, width]."""
    group = next(model.engine.ids)
    requests = [
        Request(
            id=next(model.engine.ids),
            prompt=tokens,
            max_tokens=0,
            model=model.index,
            num_input=len(tokens),
            group=group,
            tenant=tenant,
        )
        for tokens in inputs
    ]
    rows = [b""] * len(requests)
    with Submission(model.engine, requests) as submission:
        while submission.running:
            updates_by_input = await submission.next_updates()
            for index, updates in updates_by_input.items():
                update = updates[-1]  # an input gets only one: its vector, or its failure
                if not update.prompt:
                    raise failure(update.finish)
                rows[index] = update.prompt.vector
                submission.end(index)
    return np.frombuffer(b"".join(rows), np.float32).reshape(len(rows), -1)
