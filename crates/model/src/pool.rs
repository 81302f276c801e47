//! Buffers that layers borrow for their results, and that return by themselves when dropped.
//!
//! The first free buffer of a shape is always the one that is lent. So equal steps use equal
//! addresses, which lets a GPU replay them as a graph.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const HELD: &str = "a lease holds its item until it is dropped";

/// Each has its shape, and is `None` while it is lent.
type Slots<Shape, T> = Vec<(Shape, Option<T>)>;

/// Only one thread uses it at a time. The lock is there so that a model can move to that thread.
pub(crate) struct Pool<Shape, T>(Arc<Mutex<Slots<Shape, T>>>);

pub(crate) struct Lease<Shape, T> {
    pub(crate) shape: Shape,
    item: Option<T>,
    slot: usize,
    pool: Pool<Shape, T>,
}

impl<Shape, T> Pool<Shape, T> {
    fn slots(&self) -> MutexGuard<'_, Slots<Shape, T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<Shape: Copy + PartialEq, T> Pool<Shape, T> {
    pub(crate) fn new<E>(
        shapes: &[Shape],
        mut make: impl FnMut(Shape) -> Result<T, E>,
    ) -> Result<Self, E> {
        let mut slots = Vec::new();
        for &shape in shapes {
            slots.push((shape, Some(make(shape)?)));
        }
        Ok(Self(Arc::new(Mutex::new(slots))))
    }

    /// The pool grows by what `make` gives if none of this shape is free.
    pub(crate) fn take(&self, shape: Shape, make: impl FnOnce() -> T) -> Lease<Shape, T> {
        let mut slots = self.slots();
        let free = slots
            .iter()
            .position(|(own, item)| *own == shape && item.is_some());
        let slot = free.unwrap_or(slots.len());
        if free.is_none() {
            slots.push((shape, Some(make())));
        }
        Lease {
            shape,
            item: slots[slot].1.take(),
            slot,
            pool: Self(Arc::clone(&self.0)),
        }
    }

    pub(crate) fn shapes(&self) -> Vec<Shape> {
        self.slots().iter().map(|&(shape, _)| shape).collect()
    }
}

impl<Shape, T> Deref for Lease<Shape, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.item.as_ref().expect(HELD)
    }
}

impl<Shape, T> DerefMut for Lease<Shape, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.item.as_mut().expect(HELD)
    }
}

impl<Shape, T> Drop for Lease<Shape, T> {
    fn drop(&mut self) {
        self.pool.slots()[self.slot].1 = self.item.take();
    }
}

#[cfg(test)]
mod tests {
    use super::Pool;

    #[test]
    fn the_first_free_item_of_a_shape_is_lent_whatever_the_order_of_returns() {
        let pool = Pool::new(&['a'], |_| Ok::<_, ()>(0)).unwrap();
        let first = pool.take('a', || 1);
        let second = pool.take('a', || 2);
        let other = pool.take('b', || 3);
        assert_eq!([*first, *second, *other], [0, 2, 3]);

        drop(first);
        drop(second);
        assert_eq!(*pool.take('a', || 4), 0);
        assert_eq!(pool.shapes(), ['a', 'a', 'b']);
    }
}
