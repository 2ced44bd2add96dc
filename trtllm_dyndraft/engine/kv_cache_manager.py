"""Allocates slots and KV cache pages. The target and the drafter use the same page numbers."""

from __future__ import annotations

from array import array
from hashlib import sha256

from trtllm_dyndraft.engine.limits import EngineLimits
from trtllm_dyndraft.engine.page_pool import PagePool
from trtllm_dyndraft.engine.request import Request, RequestAllocation


class KVCacheManager:
    """Holds the host's copy of the page table, and the prefix cache.

    A released slot is retired: its device tables and pages stay intact, because the drafter may
    still have pending hidden states for its cached pages. Retired slots are reclaimed together,
    when they outnumber `limits.num_spare_slots` or the pages run out, so one flush serves them all.
    """

    def __init__(
        self, num_pages: int, page_size: int, limits: EngineLimits, enable_block_reuse: bool
    ) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self._limits, self._enable_block_reuse = limits, enable_block_reuse
        self.page_table: list[list[int]] = [[] for _ in range(limits.num_request_slots)]
        self._pool = PagePool(num_pages)
        self._free_slots = list(reversed(range(limits.num_request_slots)))
        self._retired_slots: list[int] = []
        self._num_reused_pages = self._num_missed_pages = 0
        # The changes that `take_updates` has not reported yet.
        self._first_new_index: dict[int, int] = {}  # by slot
        self._reclaimed_slots: list[int] = []
        self._new_pages: list[int] = []

    @property
    def num_free_pages(self) -> int:
        """The number of pages that no running request uses, cached ones included."""
        return self._pool.num_unreferenced_pages

    def get_stats(self) -> dict[str, float]:
        """Return `kvCacheStats`. The reuse counters are cumulative."""
        num_free, num_reused = self.num_free_pages, self._num_reused_pages
        return {
            "maxNumBlocks": self.num_pages,
            "usedNumBlocks": self.num_pages - num_free,
            "freeNumBlocks": num_free,
            "tokensPerBlock": self.page_size,
            "reusedBlocks": num_reused,
            "missedBlocks": self._num_missed_pages,
            "cacheHitRate": num_reused / max(num_reused + self._num_missed_pages, 1),
        }

    def find_cached_pages(self, request: Request) -> list[int]:
        """Return the pages of the longest cached prefix for which `request` needs no prefill."""
        keys = self._get_page_keys(request)
        if request.needs_prompt_logprobs:  # A cached token has no logits.
            keys = keys[: len(request.prompt_logprobs) // self.page_size]
        return self._pool.find_pages(keys)

    def count_required_pages(self, num_tokens: int, cached_pages: list[int]) -> int:
        """Return by how much a new request with `num_tokens` lowers `num_free_pages`."""
        num_new_pages = -(-num_tokens // self.page_size) - len(cached_pages)
        return num_new_pages + self._pool.count_unreferenced_pages(cached_pages)

    def allocate_request(
        self, request: Request, num_tokens: int, cached_pages: list[int]
    ) -> RequestAllocation:
        """Allocate a slot and pages for `num_tokens`, of which `cached_pages` are the first.

        The pages that its prefill will fill are cached at once. Prefill runs in order of admission,
        so a later request reads them no earlier than the forward pass that writes them.
        """
        slot, num_reused = self._free_slots.pop(), len(cached_pages)
        self._pool.acquire_pages(cached_pages)
        self.page_table[slot] += cached_pages
        self._first_new_index[slot] = 0
        self.allocate_pages(slot, num_tokens)
        prefill_end = len(request.token_ids) - 1
        self._cache_pages(request, slot, num_reused, prefill_end // self.page_size)
        self._num_reused_pages += num_reused
        self._num_missed_pages += prefill_end // self.page_size + 1 - num_reused
        return RequestAllocation(slot, prefill_end - num_reused * self.page_size, prefill_end)

    def allocate_pages(self, slot: int, num_tokens: int) -> bool:
        """Extend the pages of `slot` to hold `num_tokens`. Return False if the pages run out."""
        pages = self.page_table[slot]
        while len(pages) * self.page_size < num_tokens:
            if page := self._pool.allocate_page():
                self._first_new_index.setdefault(slot, len(pages))
                pages.append(page)
                self._new_pages.append(page)
            elif self._retired_slots:
                self._reclaim_slots()
            else:
                return False
        return True

    def release_request(self, request: Request, allocation: RequestAllocation) -> None:
        """Retire the slot, and keep in the cache exactly those pages whose KV is valid.

        A step in flight ends before any step that reuses the slot or its pages.
        """
        slot, pages = allocation.slot, self.page_table[allocation.slot]
        num_valid_pages = self._count_valid_tokens(request, allocation) // self.page_size
        self._cache_pages(request, slot, allocation.prefill_end // self.page_size, num_valid_pages)
        self._pool.uncache_pages(pages[num_valid_pages:])
        self._pool.release_pages(pages)
        pages.clear()
        self._first_new_index.pop(slot, None)
        self._retired_slots.append(slot)
        if len(self._retired_slots) > self._limits.num_spare_slots:
            self._reclaim_slots()

    def reset_prefix_cache(self) -> None:
        self._pool.uncache_all_pages()
        self._reclaim_slots()

    def take_updates(self) -> tuple[list[tuple[int, int, int]], list[int], list[int]]:
        """Return the new page table entries, reclaimed slots and new pages since the last call."""
        page_table_updates = [
            (slot, index, page)
            for slot, start in self._first_new_index.items()
            for index, page in enumerate(self.page_table[slot][start:], start)
        ]
        updates = page_table_updates, self._reclaimed_slots, self._new_pages
        self._first_new_index, self._reclaimed_slots, self._new_pages = {}, [], []
        return updates

    def _reclaim_slots(self) -> None:
        self._pool.reclaim_pages()
        self._free_slots += self._retired_slots
        self._reclaimed_slots += self._retired_slots
        self._retired_slots.clear()

    def _count_valid_tokens(self, request: Request, allocation: RequestAllocation) -> int:
        """Return how many leading tokens have both models' KV, once pending states are flushed."""
        if request.error:
            return 0
        num_prefilled = allocation.prefill_end - allocation.num_unprefilled
        max_lag = self._limits.max_draft_kv_lag
        if max_lag and request.params.max_draft_len == 0:
            return num_prefilled
        num_decoded = len(request.token_ids) - 1 - allocation.prefill_end
        return num_prefilled + max(num_decoded - max_lag, 0)

    def _cache_pages(self, request: Request, slot: int, start: int, end: int) -> None:
        if keys := self._get_page_keys(request)[start:end]:
            self._pool.cache_pages(self.page_table[slot][start:end], keys)

    def _get_page_keys(self, request: Request) -> list[bytes]:
        """Return the keys of the full pages before the last token, or none without block reuse.

        A key covers the salt, all tokens through its page, and the next token, on which a draft
        head's last entry depends.
        """
        keys, size = request.page_keys, self.page_size
        if self._enable_block_reuse and len(request.token_ids) > (len(keys) + 1) * size:
            key = keys[-1] if keys else sha256(repr(request.cache_salt).encode()).digest()
            tokens = array("I", request.token_ids[len(keys) * size :])
            for start in range(0, len(tokens) - size, size):
                key = sha256(key + tokens[start : start + size + 1].tobytes()).digest()
                keys.append(key)
        return keys
