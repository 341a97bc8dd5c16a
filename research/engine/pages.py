"""Which pages of the pool are in use. A page number means the same page in every layer."""

from collections.abc import Sequence


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


class PageAllocator:
    def __init__(self, pages: int) -> None:
        self._free = list(reversed(range(pages)))
        self._used: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise ValueError(f"{count} pages asked for, but {self.free} are free")
        pages = [self._free.pop() for _ in range(count)]
        self._used.update(pages)
        return pages

    def release(self, pages: Sequence[int]) -> None:
        for page in pages:
            if page not in self._used:
                raise ValueError(f"page {page} is not in use")
            self._used.remove(page)
            self._free.append(page)
