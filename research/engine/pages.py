"""Which pages of the pool are in use, and which hold a known prefix. A page number is the same in every layer."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def page_digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and, through the digest of the page before it, by all that precedes them."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class PageAllocator:
    """Counts each page's users. A published page keeps its content after its last user, until its place is needed."""

    def __init__(self, pages: int) -> None:
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published and unused, the least recently used first.
        self._users: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """Pages that have no user."""
        return len(self._blank) + len(self._idle)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The published pages of these digests, up to the first that is missing."""
        pages = []
        for digest in digests:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The `shared` pages, then `count` pages to write. None, with nothing taken, if too few are free."""
        if count + sum(page in self._idle for page in shared) > self.free:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = [*shared, *(self._blank.pop() if self._blank else self._evict() for _ in range(count))]
        for page in pages:
            self._users[page] = self._users.get(page, 0) + 1
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a page that will not be written again. Of two with the same content, the first is kept."""
        if self._page_of.setdefault(digest, page) == page:
            self._digest_of[page] = digest

    def renew(self, page: int, digest: bytes) -> None:
        """Offers a page again. It takes the place of one with the same content that is gone, or has no user."""
        if (earlier := self._page_of.get(digest, page)) in self._idle:
            del self._idle[earlier], self._page_of[self._digest_of.pop(earlier)]
            self._blank.append(earlier)
        self.publish(page, digest)

    def release(self, pages: Sequence[int]) -> None:
        """Takes one sequence's pages in order. Its end is evicted first: a page is no use without those before it."""
        for page in reversed(pages):
            if page not in self._users:
                raise ValueError(f"page {page} is not in use")
            if users := self._users.pop(page) - 1:
                self._users[page] = users
            elif page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page
