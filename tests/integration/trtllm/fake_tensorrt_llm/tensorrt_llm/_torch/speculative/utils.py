"""Looks up the draft length in the schedule, and pads or truncates each request's draft."""


def get_draft_len_for_batch_size(draft_len_schedule, batch_size, max_draft_len):
    return next((k for bound, k in draft_len_schedule.items() if batch_size <= bound), 0)


def has_schedule(spec_config):
    return bool(
        spec_config
        and spec_config.draft_len_schedule
        and spec_config.spec_dec_mode.support_dynamic_draft_len()
    )


def resolve_draft_len(model_engine, scheduled_batch):
    spec_config, draft_len = model_engine.spec_config, model_engine.max_draft_len
    if has_schedule(spec_config):
        schedule = spec_config.draft_len_schedule
        draft_len = get_draft_len_for_batch_size(schedule, scheduled_batch.batch_size, draft_len)
    width = model_engine.get_tokens_per_step(draft_len) - 1
    for request in scheduled_batch.generation_requests:
        request.py_needs_onehot_draft_probs = not request.py_draft_tokens
        request.py_draft_tokens = (request.py_draft_tokens + [0] * width)[:width]
    return draft_len
