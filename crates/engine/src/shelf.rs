//! Hands out the slots of a side pool. One that nobody holds keeps its contents until it is needed for something else.

use std::collections::BTreeMap;

use reflexd_step::Worth;

struct Slot<Place> {
    /// Where in the prefix tree others can find it. Without one it is its holder's alone.
    place: Option<Place>,
    holds: usize,
    worth: Worth,
    idle_since: u64,
}

impl<Place> Slot<Place> {
    /// What is kept on the off chance goes first, and otherwise the least recently used.
    fn turn(&self) -> (bool, u64) {
        (self.worth > Worth::Chance, self.idle_since)
    }
}

pub(crate) struct Shelf<Place> {
    capacity: usize,
    /// Grows on demand, so that the executor's memory is touched only as far as it is needed.
    slots: Vec<Slot<Place>>,
    free: Vec<u32>,
    idle: BTreeMap<(bool, u64), u32>,
    clock: u64,
}

impl<Place> Shelf<Place> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            capacity,
            slots: Vec::new(),
            free: Vec::new(),
            idle: BTreeMap::new(),
            clock: 0,
        }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Returns a slot with one hold on it, and the place that has lost it.
    pub(crate) fn take(&mut self) -> (u32, Option<Place>) {
        let fresh = Slot {
            place: None,
            holds: 1,
            worth: Worth::Chance,
            idle_since: 0,
        };
        if self.free.is_empty() && self.slots.len() < self.capacity {
            self.slots.push(fresh);
            return (self.slots.len() as u32 - 1, None);
        }
        let id = self.free.pop().or_else(|| Some(self.idle.pop_first()?.1));
        let id = id.expect("the scheduler runs no more sequences than there are slots for");
        (
            id,
            std::mem::replace(&mut self.slots[id as usize], fresh).place,
        )
    }

    pub(crate) fn place(&self, id: u32) -> Option<&Place> {
        self.slots[id as usize].place.as_ref()
    }

    pub(crate) fn worth(&self, id: u32) -> Worth {
        self.slots[id as usize].worth
    }

    pub(crate) fn hold(&mut self, id: u32) {
        let slot = &mut self.slots[id as usize];
        if slot.holds == 0 {
            self.idle.remove(&slot.turn());
        }
        slot.holds += 1;
    }

    pub(crate) fn let_go(&mut self, id: u32) {
        let slot = &mut self.slots[id as usize];
        slot.holds -= 1;
        if slot.holds == 0 && slot.place.is_none() {
            self.free.push(id);
        } else if slot.holds == 0 {
            self.clock += 1;
            slot.idle_since = self.clock;
            self.idle.insert(slot.turn(), id);
        }
    }

    pub(crate) fn set_place(&mut self, id: u32, place: Option<Place>) {
        self.touch(id, |slot| slot.place = place);
    }

    pub(crate) fn promote(&mut self, id: u32, worth: Worth) {
        self.touch(id, |slot| slot.worth = slot.worth.max(worth));
    }

    /// A later turn of its conversation has come.
    pub(crate) fn supersede(&mut self, id: u32) {
        if self.worth(id) == Worth::Turn {
            self.touch(id, |slot| slot.worth = Worth::Chance);
        }
    }

    fn touch(&mut self, id: u32, change: impl FnOnce(&mut Slot<Place>)) {
        self.hold(id);
        change(&mut self.slots[id as usize]);
        self.let_go(id);
    }
}

#[cfg(test)]
impl<Place> Shelf<Place> {
    /// Panics unless every slot is in exactly one state, and has just these holds and places.
    pub(crate) fn assert_consistent(&self, held: &[u32], placed: usize) {
        for (id, slot) in (0..).zip(&self.slots) {
            assert_eq!(
                slot.holds,
                held.iter().filter(|&&other| other == id).count()
            );
            let is_idle = self.idle.get(&slot.turn()) == Some(&id);
            let times_free = self.free.iter().filter(|&&other| other == id).count();
            assert_eq!(is_idle, slot.holds == 0 && slot.place.is_some());
            assert_eq!(
                times_free,
                usize::from(slot.holds == 0 && slot.place.is_none())
            );
            assert!(slot.place.is_some() || slot.holds <= 1);
        }
        assert_eq!(
            self.slots
                .iter()
                .filter(|slot| slot.place.is_some())
                .count(),
            placed
        );
    }
}
