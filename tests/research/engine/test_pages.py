import pytest

from research.engine.pages import PageAllocator, pages_for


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
    with pytest.raises(ValueError, match="3 pages asked for, but 2 are free"):
        allocator.take(3)
    assert allocator.free == 2


def test_a_page_cannot_be_released_twice():
    allocator = PageAllocator(2)
    pages = allocator.take(1)
    allocator.release(pages)
    with pytest.raises(ValueError, match="not in use"):
        allocator.release(pages)
