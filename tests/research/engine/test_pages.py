import pytest

from research.engine.pages import PageAllocator, page_digest, pages_for


def published(allocator, *digests):
    pages = allocator.take(len(digests))
    for page, digest in zip(pages, digests, strict=True):
        allocator.publish(page, digest)
    return pages


def test_pages_for_rounds_up():
    assert [pages_for(tokens, 16) for tokens in (0, 1, 16, 17)] == [0, 1, 1, 2]


def test_each_page_is_lent_once_until_it_is_released():
    allocator = PageAllocator(5)
    first, second = allocator.take(2), allocator.take(3)
    assert sorted(first + second) == [0, 1, 2, 3, 4]
    allocator.release(first)
    assert sorted(allocator.take(2)) == sorted(first)


def test_asking_for_too_many_takes_none():
    allocator = PageAllocator(2)
    allocator.release(published(allocator, b"a"))
    assert allocator.take(3) is None
    assert allocator.take(2, shared=allocator.find([b"a"])) is None  # The shared page cannot also be evicted.
    assert (allocator.free, len(allocator.find([b"a"]))) == (2, 1)


def test_a_page_cannot_be_released_twice():
    allocator = PageAllocator(2)
    pages = allocator.take(1)
    allocator.release(pages)
    with pytest.raises(ValueError, match="not in use"):
        allocator.release(pages)


def test_a_shared_page_is_free_only_after_its_last_user():
    allocator = PageAllocator(1)
    pages = published(allocator, b"a")
    assert allocator.take(0, shared=allocator.find([b"a", b"b"])) == pages
    allocator.release(pages)
    assert allocator.take(1) is None
    allocator.release(pages)
    assert (allocator.take(1), allocator.find([b"a"])) == (pages, [])


def test_blank_pages_go_first_then_the_least_recently_used_from_a_sequences_end():
    allocator = PageAllocator(5)
    a, b = published(allocator, b"a0", b"a1"), published(allocator, b"b0", b"b1")
    allocator.release(a)
    allocator.release(b)
    allocator.release(allocator.take(0, shared=allocator.find([b"a0", b"a1"])))
    assert allocator.take(5) == [4, b[1], b[0], a[1], a[0]]


def test_a_digest_depends_on_the_whole_prefix():
    def second(first, tokens):
        return page_digest(page_digest(b"", first), tokens)

    digests = [page_digest(b"", [1, 2]), second([0, 0], [1, 2]), second([0, 1], [1, 2]), second([1, 2], [0, 1])]
    assert len({*digests, page_digest(b"", [1, 23]), page_digest(b"", [12, 3]), page_digest(b"", [257, 2])}) == 7
    assert second([0, 0], [1, 2]) == digests[1]
