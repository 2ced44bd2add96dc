"""Reference-counted KV cache pages, with a lookup by content key and LRU eviction."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile


class PagePool:
    """Page 0, the null page, is never allocated. A page that has a key is called cached.

    A page without references is retired until `reclaim_pages`: lookups find it, but it is not
    reallocated. After that it is evictable if it is cached, and free otherwise.
    """

    def __init__(self, num_pages: int) -> None:
        # A stack: reusing freed pages first leaves the others unbacked by memory on a CPU.
        self._free_pages = list(range(num_pages, 0, -1))
        self._evictable_pages: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._retired_pages: dict[int, None] = {}
        self._ref_counts = [0] * (num_pages + 1)
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def num_unreferenced_pages(self) -> int:
        return len(self._free_pages) + len(self._evictable_pages) + len(self._retired_pages)

    def count_unreferenced_pages(self, pages: list[int]) -> int:
        return [self._ref_counts[page] for page in pages].count(0)

    def allocate_page(self) -> int | None:
        """Return a page with one reference and no key, or None if none is free or evictable."""
        if self._free_pages:
            page = self._free_pages.pop()
        elif self._evictable_pages:
            page, _ = self._evictable_pages.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        else:
            return None
        self._ref_counts[page] = 1
        return page

    def acquire_pages(self, pages: list[int]) -> None:
        """Add a reference to each of the cached `pages`."""
        for page in pages:
            self._ref_counts[page] += 1
            self._evictable_pages.pop(page, None)
            self._retired_pages.pop(page, None)

    def release_pages(self, pages: list[int]) -> None:
        """Drop a reference to each of `pages`. The last of them will be evicted first."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._retired_pages[page] = None

    def reclaim_pages(self) -> None:
        """Make the retired pages available to `allocate_page`."""
        for page in self._retired_pages:
            if page in self._key_by_page:
                self._evictable_pages[page] = None
            else:
                self._free_pages.append(page)
        self._retired_pages.clear()

    def find_pages(self, keys: list[bytes]) -> list[int]:
        """Return the cached pages of `keys`, up to the first miss."""
        return [self._page_by_key[key] for key in takewhile(self._page_by_key.__contains__, keys)]

    def cache_pages(self, pages: list[int], keys: list[bytes]) -> None:
        """Assign `keys` to referenced `pages`. A page replaces an older one with the same key."""
        for page, key in zip(pages, keys, strict=True):
            if key in self._page_by_key:
                self.uncache_pages([self._page_by_key[key]])
            self._page_by_key[key], self._key_by_page[page] = page, key

    def uncache_pages(self, pages: Iterable[int]) -> None:
        """Remove the keys of `pages`, if they have any. Existing references stay valid."""
        for page in pages:
            if key := self._key_by_page.pop(page, None):
                del self._page_by_key[key]
                if page in self._evictable_pages:
                    del self._evictable_pages[page]
                    self._free_pages.append(page)

    def uncache_all_pages(self) -> None:
        self.uncache_pages(list(self._key_by_page))
