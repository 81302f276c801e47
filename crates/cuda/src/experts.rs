//! The routes of a step's tokens to experts. They stay on the device, so a step with experts can be
//! a graph too.

use reflexd_compute::{ComputeError, Router};

use crate::buffer::Buffer;
use crate::driver::Address;
use crate::module::Rows;
use crate::padding::padded_rows;
use crate::queue::{Argument, Queue, arguments};

/// This mirrors `MAX_EXPERTS` in `kernels/experts.cu`.
const MAX_EXPERTS: usize = 1024;

/// This keeps the routes of the largest step within the limit on a grid's second dimension.
const MAX_CHOSEN: usize = 31;

/// A fused product has two kernels, whose blocks take this many tokens or routes.
pub(crate) const SMALL_TILE: usize = 8;
pub(crate) const LARGE_TILE: usize = 32;

const WORD: usize = size_of::<u32>();

pub struct Routes {
    /// The number of experts.
    count: usize,
    /// The number of experts that each token goes to.
    top_k: usize,
    /// The expert of each route.
    pub(crate) experts: Address,
    weights: Address,
    /// The routes, sorted into tiles. All routes of a tile go to one expert.
    pub(crate) members: Address,
    rows: usize,
}

impl Routes {
    /// `allocate` reserves a number of bytes, and returns their address.
    pub(crate) fn new(
        max_rows: usize,
        count: usize,
        top_k: usize,
        mut allocate: impl FnMut(usize) -> Result<Address, ComputeError>,
    ) -> Result<Self, ComputeError> {
        if count > MAX_EXPERTS || top_k > MAX_CHOSEN {
            return Err(ComputeError::Device(format!(
                "the GPU kernels choose up to {MAX_CHOSEN} of {MAX_EXPERTS} experts, \
                 not {top_k} of {count}; use --device cpu"
            )));
        }

        let routes = padded_rows(max_rows) * top_k;
        let experts = allocate(routes * WORD)?;
        let weights = allocate(routes * WORD)?;
        let members = allocate((routes + count * LARGE_TILE) * WORD)?;
        Ok(Self {
            count,
            top_k,
            experts,
            weights,
            members,
            rows: 0,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.rows * self.top_k
    }

    /// The large tiles pay once the average expert would fill a small one.
    pub(crate) fn tile_routes(&self) -> usize {
        if self.len() >= self.count * SMALL_TILE {
            LARGE_TILE
        } else {
            SMALL_TILE
        }
    }

    /// The most tiles that any choice of experts needs.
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
        let arguments = arguments![
            logits.view(),
            slots,
            router.expert_scales.address,
            self.count,
            self.top_k,
            usize::from(router.renormalize),
            self.experts,
            self.weights
        ];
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
        let [shared, logits] = match shared {
            Some(buffers) => buffers.map(Buffer::view),
            None => [Rows::default(); 2],
        };
        let arguments = arguments![
            routed.view(),
            self.experts,
            self.weights,
            self.top_k,
            shared,
            logits,
            out.reshape(self.rows, routed.width),
            out.width
        ];
        queue.launch_rows("combine_experts", out.chunks(), self.rows, arguments);
    }
}
