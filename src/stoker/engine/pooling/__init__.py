"""Requests to a pooling model, which returns embeddings or scores and generates nothing.

`processor` checks and tokenizes a `request`, and a `job` runs it through the journal:

    processed = engine.pooling_processor.process(PoolingRequest(inputs=texts, task="embed"))
    with engine.add_pooling_request(processed) as job:
        await job.wait()
    vectors = job.outputs

For pairs of texts, call `process_scores`, and give the outputs to `scoring.compute_scores`.
"""
