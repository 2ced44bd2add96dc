"""Only the names that the hooks check. The fake's SA mode uses the toy drafter."""


class SuffixAutomatonManager:
    _gpu_draft_tokens = None

    def _ensure_workspace(self, max_draft_len):
        pass
