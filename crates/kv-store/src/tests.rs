//! The tiers over a device of plain bytes, in which each page is filled with its own number.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use reflexd_compute::{ComputeError, Porter};
use reflexd_engine::{Block, Key, Load, Pool, Resident, Store, Tier};
use tempfile::TempDir;

use crate::shelves::{Caller, Shelves};
use crate::{Disk, Options, Tiers};

/// With its header, such a page takes one block of the disk.
const PAGE_BYTES: usize = 4000;
const SLOTS: usize = 16;

#[derive(Clone, Default)]
struct Device {
    slots: Arc<Mutex<[u8; SLOTS]>>,
    /// If there is one, each copy to the device takes a message from it first.
    turnstile: Arc<Mutex<Option<mpsc::Receiver<()>>>>,
}

impl Porter for Device {
    fn slot_bytes(&self) -> usize {
        PAGE_BYTES
    }

    fn copy_out(&self, slot: u32, to: &mut [u8]) -> Result<(), ComputeError> {
        to.fill(self.slots.lock().unwrap()[slot as usize]);
        Ok(())
    }

    fn copy_in(&self, slot: u32, from: &[u8]) -> Result<(), ComputeError> {
        self.turnstile
            .lock()
            .unwrap()
            .as_ref()
            .map(mpsc::Receiver::recv);
        assert!(from.iter().all(|&byte| byte == from[0]));
        self.slots.lock().unwrap()[slot as usize] = from[0];
        Ok(())
    }
}

/// Page 11 follows page 10, and each multiple of ten starts a prompt.
fn page(number: u8) -> Block {
    let (key, index) = (
        |number: u8| Key(u128::from(number) << 120),
        u32::from(number % 10),
    );
    let parent = if index == 0 { Key(0) } else { key(number - 1) };
    Block {
        parent,
        pool: Pool::Pages,
        tokens: 32,
        key: key(number),
        start: 32 * index,
    }
}

fn in_slots(numbers: impl Iterator<Item = u8>) -> Vec<Resident> {
    numbers
        .zip(0..)
        .map(|(number, index)| Resident {
            block: page(number),
            index,
        })
        .collect()
}

fn outcome(mut load: Box<dyn Load>) -> usize {
    std::iter::repeat_with(|| load.outcome())
        .inspect(|_| thread::yield_now())
        .flatten()
        .next()
        .unwrap()
}

struct Rig {
    tiers: Tiers,
    device: Device,
}

impl Rig {
    fn new(host_pages: u64, disk: Option<(&TempDir, u64)>) -> Self {
        Self::expiring(host_pages, disk, None)
    }

    fn expiring(
        host_pages: u64,
        disk: Option<(&TempDir, u64)>,
        disk_life: Option<std::time::Duration>,
    ) -> Self {
        let device = Device::default();
        let tiers = Tiers::start(Options {
            identity: Key(0),
            porters: [
                Box::new(device.clone()),
                Box::new(Vec::<Box<dyn Porter>>::new()),
            ],
            side: Pool::Windows,
            host_bytes: host_pages * 4300,
            disk: disk.map(|(folder, pages)| Disk::open(folder.path().into(), Some(pages * 4096))),
            disk_life,
            always_restores: false,
        });
        Self {
            tiers: tiers.unwrap(),
            device,
        }
    }

    /// As a step would, from the first slot on.
    fn compute(&self, numbers: std::ops::Range<u8>) {
        let residents = in_slots(numbers.clone());
        self.tiers
            .vacate(&residents.iter().map(Resident::slot).collect::<Vec<_>>());
        self.device
            .slots
            .lock()
            .unwrap()
            .iter_mut()
            .zip(numbers)
            .for_each(|(slot, number)| *slot = number);
        self.tiers.offer(residents);
    }

    fn restore(&self, numbers: std::ops::Range<u8>) -> Vec<u8> {
        let loaded = outcome(self.tiers.load(in_slots(numbers)));
        self.device.slots.lock().unwrap()[..loaded].to_vec()
    }
}

#[test]
fn pages_expire_while_the_server_is_idle() {
    let folder = TempDir::new().unwrap();
    let rig = Rig::expiring(
        0,
        Some((&folder, 100)),
        Some(std::time::Duration::from_secs(2)),
    );
    let pages = || Disk::open(folder.path().into(), None).summary().pages;
    rig.compute(10..13);
    rig.tiers.flush();
    assert_eq!(pages(), 3);
    let is_empty_after_a_pause = |_| {
        thread::sleep(std::time::Duration::from_millis(100));
        pages() == 0
    };
    assert!((0..600).any(is_empty_after_a_pause));
}

#[test]
fn the_host_keeps_what_the_device_gave_up_last() {
    let rig = Rig::new(6, None);
    [10, 20, 30, 40]
        .into_iter()
        .for_each(|first| rig.compute(first..first + 3));
    assert_eq!(
        [10, 20, 30].map(|first| rig.tiers.find(&page(first))),
        [None, Some(Tier::Host), Some(Tier::Host)]
    );
    assert_eq!(rig.restore(20..23), [20, 21, 22]);
    assert_eq!(
        rig.restore(40..43),
        [40, 41, 42],
        "the restore lost what it overwrote"
    );
}

#[test]
fn a_restore_stops_at_the_first_page_that_is_nowhere() {
    let rig = Rig::new(6, None);
    [10..12, 20..24]
        .into_iter()
        .for_each(|pages| rig.compute(pages));
    assert_eq!(rig.restore(10..14), [10, 11]);
}

#[test]
fn pages_that_are_overwritten_before_their_turn_still_reach_the_disk() {
    let folder = TempDir::new().unwrap();
    let rig = Rig::new(0, Some((&folder, 100)));
    (1..=6).for_each(|prompt| rig.compute(10 * prompt..10 * prompt + 9));
    rig.tiers.flush();
    let restarted = Rig::new(0, Some((&folder, 100)));
    for pages in (1..=6).map(|prompt| 10 * prompt..10 * prompt + 9) {
        assert_eq!(restarted.restore(pages.clone()), pages.collect::<Vec<u8>>());
    }
}

#[test]
fn a_full_disk_gives_up_the_end_of_the_oldest_prompt() {
    let folder = TempDir::new().unwrap();
    let rig = Rig::new(0, Some((&folder, 7)));
    [10..15, 20..24]
        .into_iter()
        .for_each(|pages| rig.compute(pages));
    rig.tiers.flush();
    let restarted = Rig::new(0, Some((&folder, 7)));
    assert_eq!(
        [restarted.restore(10..15), restarted.restore(20..24)],
        [vec![10, 11, 12], vec![20, 21, 22, 23]]
    );
}

#[test]
fn a_cancelled_restore_reports_only_pages_that_have_arrived() {
    for passed in 0..4 {
        let (rig, (pass, turnstile)) = (Rig::new(32, None), mpsc::sync_channel(0));
        [10..19, 20..29]
            .into_iter()
            .for_each(|pages| rig.compute(pages));
        *rig.device.turnstile.lock().unwrap() = Some(turnstile);
        let mut load = rig.tiers.load(in_slots(10..19));
        (0..passed).for_each(|_| pass.send(()).unwrap());
        load.cancel();
        drop(pass);
        let loaded = outcome(load);
        assert!(
            loaded < 9
                && rig.device.slots.lock().unwrap()[..loaded]
                    .iter()
                    .copied()
                    .eq((10..).take(loaded))
        );
        assert_eq!(rig.restore(20..29), (20..29).collect::<Vec<u8>>());
    }
}

#[test]
fn nothing_is_saved_from_a_device_that_has_failed() {
    let folder = TempDir::new().unwrap();
    let rig = Rig::new(8, Some((&folder, 100)));
    rig.tiers.abandon();
    [10..13, 20..23]
        .into_iter()
        .for_each(|pages| rig.compute(pages));
    rig.tiers.flush();
    assert_eq!(
        (
            rig.tiers.find(&page(10)),
            Disk::open(folder.path().into(), None).summary().pages
        ),
        (None, 0)
    );
}

#[test]
fn a_page_that_a_crowded_disk_has_lent_to_the_host_comes_back() {
    let (folder, device) = (TempDir::new().unwrap(), Device::default());
    let porters: [Box<dyn Porter>; 2] = [Box::new(device), Box::new(Vec::<Box<dyn Porter>>::new())];
    let shelves = Shelves::new(
        porters,
        Pool::Windows,
        4 * 4300,
        Some(Disk::open(folder.path().into(), Some(4 * 4096))),
    );
    let on_disk = |number| shelves.disk.as_ref().unwrap().has(&page(number));
    for number in [10, 20, 30, 40, 50] {
        let resident = Resident {
            block: page(number),
            index: 0,
        };
        shelves.residents.label(&[resident]);
        shelves.write(resident.block, &[number; PAGE_BYTES]);
        assert_eq!(on_disk(10), number < 50);
        shelves.vacate(resident.slot(), Caller::Scheduler);
    }
    shelves.pay_debts();
    assert!(
        on_disk(10)
            && [20, 30, 40, 50]
                .iter()
                .all(|&number| shelves.find(&page(number)).is_some())
    );
}

#[test]
fn a_tier_seems_free_until_it_has_been_timed() {
    let (rig, (pass, turnstile)) = (Rig::new(32, None), mpsc::sync_channel(0));
    [10..11, 20..21]
        .into_iter()
        .for_each(|pages| rig.compute(pages));
    assert_eq!(rig.tiers.cost(Tier::Host, Pool::Pages), Duration::ZERO);
    *rig.device.turnstile.lock().unwrap() = Some(turnstile);
    let load = rig.tiers.load(in_slots(10..11));
    pass.send(()).unwrap();
    assert!(outcome(load) == 1 && rig.tiers.cost(Tier::Host, Pool::Pages) > Duration::ZERO);
}
