//! The kernels in the embedded PTX. Each one's parameters and block size are read from the PTX
//! itself.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of};
use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};

use crate::driver::{Address, Stream};

/// `kernels/generate_ptx.py` makes this file.
const PTX: &str = concat!(include_str!("../kernels.ptx"), "\0");

/// A matrix as a kernel takes it. This mirrors `Rows` in `kernels/types.cuh`, and its default is
/// null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Rows {
    pub(crate) address: Address,
    pub(crate) stride: u32,
    /// One means `f32`, and zero means bf16.
    pub(crate) is_full: u32,
}

/// One argument of a kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value {
    Address(Address),
    Int(i32),
    Float(f32),
    Rows(Rows),
}

impl Value {
    /// Its type as PTX declares it, its alignment and its bytes.
    fn encoding(&self) -> (&'static str, usize, &[u8]) {
        match self {
            Self::Address(address) => (".u64", 8, bytes_of(address)),
            Self::Int(int) => (".u32", 4, bytes_of(int)),
            Self::Float(float) => (".f32", 4, bytes_of(float)),
            Self::Rows(rows) => (".align 8 .b8", 8, bytes_of(rows)),
        }
    }
}

#[derive(Debug, PartialEq)]
struct Signature {
    parameters: Vec<&'static str>,
    threads: u32,
}

fn signatures() -> impl Iterator<Item = (&'static str, Signature)> {
    PTX.split(".entry ").skip(1).filter_map(parse_entry)
}

/// Reads `name(.param TYPE NAME, ...) .maxntid THREADS, ...`.
fn parse_entry(entry: &'static str) -> Option<(&'static str, Signature)> {
    let (name, rest) = entry.split_once('(')?;
    let (declarations, rest) = rest.split_once(')')?;
    let parameters = declarations
        .split(".param ")
        .filter_map(|text| Some(text.trim().rsplit_once(' ')?.0))
        .collect();

    let block_size = rest.trim_start().strip_prefix(".maxntid ")?;
    let threads = block_size.split(',').next()?.parse().ok()?;
    Some((
        name,
        Signature {
            parameters,
            threads,
        },
    ))
}

impl Signature {
    /// Lays the arguments out as a struct. Panics if they are not what the kernel takes.
    fn pack(&self, kernel: &str, arguments: &[Value]) -> Vec<u8> {
        let types = arguments.iter().map(|argument| argument.encoding().0);
        assert!(
            types.eq(self.parameters.iter().copied()),
            "{kernel} takes {:?}, not {arguments:?}",
            self.parameters
        );
        let mut packed = Vec::new();
        for (_, alignment, bytes) in arguments.iter().map(Value::encoding) {
            packed.resize(packed.len().next_multiple_of(alignment), 0);
            packed.extend_from_slice(bytes);
        }
        packed
    }
}

pub(crate) struct Module {
    stream: Arc<Stream>,
    raw: sys::CUmodule,
    kernels: HashMap<&'static str, (sys::CUfunction, Signature)>,
}

// SAFETY: a module and its functions may be used from any thread.
unsafe impl Send for Module {}

impl Module {
    /// The driver compiles the PTX for its GPU, and keeps the result in a cache of its own.
    pub(crate) fn load(stream: &Arc<Stream>) -> Result<Self, DriverError> {
        stream.bind()?;
        // SAFETY: the text ends with a null.
        let raw = unsafe { result::module::load_data(PTX.as_ptr().cast()) }?;
        let mut module = Self {
            stream: Arc::clone(stream),
            raw,
            kernels: HashMap::new(),
        };
        for (name, signature) in signatures() {
            let symbol = CString::new(name).unwrap_or_default();
            // SAFETY: the module is loaded.
            let function = unsafe { result::module::get_function(raw, symbol) }?;
            module.kernels.insert(name, (function, signature));
        }
        Ok(module)
    }

    /// The number of threads in one of a kernel's blocks.
    pub(crate) fn threads(&self, kernel: &str) -> usize {
        self.kernels[kernel].1.threads as usize
    }

    /// Lets a kernel have this much dynamic shared memory. Returns how many of its blocks a
    /// multiprocessor then holds.
    pub(crate) fn allow_shared_memory(
        &self,
        kernel: &str,
        bytes: usize,
    ) -> Result<usize, DriverError> {
        const ALL_OF_THE_CACHE: i32 = 100;
        let (function, signature) = &self.kernels[kernel];
        self.stream.bind()?;

        let set = |attribute, value| {
            // SAFETY: the function belongs to the loaded module.
            unsafe { result::function::set_function_attribute(*function, attribute, value) }
        };
        set(
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            bytes as i32,
        )?;
        set(
            Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            ALL_OF_THE_CACHE,
        )?;

        let threads = signature.threads as i32;
        // SAFETY: the function belongs to the loaded module.
        let blocks = unsafe {
            result::occupancy::max_active_block_per_multiprocessor(*function, threads, bytes)
        }?;
        Ok(blocks as usize)
    }

    pub(crate) fn launch(
        &self,
        kernel: &str,
        grid: [usize; 2],
        shared_bytes: usize,
        arguments: &[Value],
    ) -> Result<(), DriverError> {
        let (function, signature) = &self.kernels[kernel];
        let mut packed = signature.pack(kernel, arguments);
        let mut len = packed.len();
        let option = |number: u32| without_provenance_mut::<c_void>(number as usize);
        let mut options = [
            option(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
            packed.as_mut_ptr().cast(),
            option(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
            (&raw mut len).cast(),
            option(sys::CU_LAUNCH_PARAM_END_AS_INT),
        ];

        let stream = self.stream.bind()?;
        // SAFETY: the driver copies the arguments before it returns. Kernels get device addresses
        // only, so a wrong one fails the context and cannot touch the host.
        unsafe {
            sys::cuLaunchKernel(
                *function,
                grid[0] as u32,
                grid[1] as u32,
                1,
                signature.threads,
                1,
                1,
                shared_bytes as u32,
                stream,
                null_mut(),
                options.as_mut_ptr(),
            )
        }
        .result()
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if self.stream.bind().is_ok() {
            // SAFETY: it is unloaded once, and its functions go with `self`.
            unsafe { result::module::unload(self.raw) }.ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{PTX, Rows, Signature, Value, signatures};

    fn gather_rows() -> Signature {
        signatures()
            .find(|(name, _)| *name == "gather_rows")
            .unwrap()
            .1
    }

    #[test]
    fn every_kernel_has_a_signature() {
        assert_eq!(signatures().count(), PTX.matches(".entry ").count());
        assert_eq!(
            gather_rows(),
            Signature {
                parameters: vec![".align 8 .b8", ".u64", ".align 8 .b8", ".u32"],
                threads: 256
            }
        );
    }

    #[test]
    #[should_panic = "gather_rows takes"]
    fn arguments_of_the_right_size_but_the_wrong_type_are_caught() {
        let rows = Value::Rows(Rows::default());
        gather_rows().pack(
            "gather_rows",
            &[rows, Value::Address(0), rows, Value::Float(1.0)],
        );
    }
}
