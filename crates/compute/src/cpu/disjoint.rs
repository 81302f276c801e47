//! Lets the tasks of a parallel region write to different parts of one slice.

use std::marker::PhantomData;
use std::ops::Range;

/// A slice of which several tasks each write their own parts.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands `&mut T` to other threads, which `T: Send` allows.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(super) fn new(items: &'a mut [T]) -> Self {
        Self {
            start: items.as_mut_ptr(),
            len: items.len(),
            borrow: PhantomData,
        }
    }

    /// Borrows a part for writing.
    ///
    /// # Safety
    /// No other slice that overlaps `range` may be in use at the same time.
    #[inline(always)]
    pub(super) unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller promises that it is not aliased.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// Borrows a part for reading.
    ///
    /// # Safety
    /// No mutable slice that overlaps `range` may be in use at the same time.
    pub(super) unsafe fn read(&self, range: Range<usize>) -> &'a [T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller promises that nothing writes to it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}
