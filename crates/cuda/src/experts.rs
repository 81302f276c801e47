//! The routes of a step's tokens to experts. They stay on the device, so a step with experts can be a graph too.

use reflexd_compute::{ComputeError, Router};

use crate::buffer::Buffer;
use crate::driver::Address;
use crate::module::Rows;
use crate::queue::{Argument, Queue, arguments, padded_rows};

/// As in `kernels/experts.cu`.
const MAX_EXPERTS: usize = 1024;

/// Keeps the routes of the largest step within the limit on a grid's second dimension.
const MAX_CHOSEN: usize = 31;

/// The routes that one block of a product takes, in its two kernels.
pub(crate) const TILE_ROUTES: [usize; 2] = [8, 32];

const WORD: usize = size_of::<u32>();

pub struct Routes {
    count: usize,
    chosen: usize,
    /// For each route.
    pub(crate) experts: Address,
    weights: Address,
    /// The routes in tiles, each of which has one expert's.
    pub(crate) members: Address,
    rows: usize,
}

impl Routes {
    /// `allocate` gives the address of so many bytes.
    pub(crate) fn new(
        max_rows: usize,
        count: usize,
        chosen: usize,
        mut allocate: impl FnMut(usize) -> Result<Address, ComputeError>,
    ) -> Result<Self, ComputeError> {
        if count > MAX_EXPERTS || chosen > MAX_CHOSEN {
            return Err(ComputeError::Device(format!(
                "the GPU kernels choose up to {MAX_CHOSEN} of {MAX_EXPERTS} experts, not {chosen} of {count}; use --device cpu"
            )));
        }
        let routes = padded_rows(max_rows) * chosen;
        let (experts, weights) = (allocate(routes * WORD)?, allocate(routes * WORD)?);
        let members = allocate((routes + count * TILE_ROUTES[1]) * WORD)?;
        Ok(Self {
            count,
            chosen,
            experts,
            weights,
            members,
            rows: 0,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.rows * self.chosen
    }

    /// The large tiles pay once the average expert would fill a small one.
    pub(crate) fn tile_routes(&self) -> usize {
        TILE_ROUTES[usize::from(self.len() >= self.count * TILE_ROUTES[0])]
    }

    /// The most that any choice of experts needs.
    pub(crate) fn tiles(&self) -> usize {
        self.len().min(self.len() / self.tile_routes() + self.count)
    }

    pub(crate) fn choose(
        &mut self,
        queue: &mut Queue,
        slots: Argument,
        logits: &Buffer,
        router: &Router<Buffer>,
    ) {
        assert_eq!(logits.width, self.count);
        self.rows = logits.rows;
        let mut arguments = arguments![
            logits.view(),
            slots,
            router.gains.address,
            self.count,
            self.chosen
        ];
        arguments.extend(arguments![
            usize::from(router.normalizes),
            self.experts,
            self.weights
        ]);
        queue.launch("choose_experts", [self.rows, 1], arguments);
        let places = self.tiles() * self.tile_routes();
        let arguments = arguments![
            self.experts,
            self.len(),
            self.count,
            self.tile_routes(),
            self.members,
            places
        ];
        queue.launch("group_routes", [1, 1], arguments);
    }

    pub(crate) fn combine(
        &self,
        queue: &mut Queue,
        routed: &Buffer,
        shared: Option<[&Buffer; 2]>,
        out: &mut Buffer,
    ) {
        let [shared, logits] = shared.map_or([Rows::default(); 2], |both| both.map(Buffer::view));
        let mut arguments = arguments![
            routed.view(),
            self.experts,
            self.weights,
            self.chosen,
            shared,
            logits
        ];
        arguments.extend(arguments![out.reshape(self.rows, routed.width), out.width]);
        queue.launch_rows("combine_experts", out.chunks(), self.rows, arguments);
    }
}
