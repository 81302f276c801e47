//! Compresses bytes with zstd, alone or as their difference from other bytes.

use zstd::zstd_safe::{self, CCtx, CParameter, DCtx, ErrorCode};

use crate::format::{damaged, unstorable};

/// A match may lie this many bits back, which spans the largest record and its base.
const WINDOW_LOG: u32 = 30;

/// No record is this large, so a frame that claims more is damaged.
const MAX_PLAIN_BYTES: u64 = 1 << 31;

pub(crate) fn compress(plain: &[u8]) -> rusqlite::Result<Vec<u8>> {
    let compress = || {
        let mut packed = Vec::with_capacity(zstd_safe::compress_bound(plain.len()));
        context()?.compress2(&mut packed, plain)?;
        Ok(packed)
    };
    compress().map_err(|code| unstorable(zstd_safe::get_error_name(code)))
}

/// Returns `None` if the difference takes more than `limit` bytes.
pub(crate) fn difference(plain: &[u8], base: &[u8], limit: usize) -> Option<Vec<u8>> {
    let compress = || -> Result<Vec<u8>, ErrorCode> {
        let mut context = context()?;
        context.set_parameter(CParameter::WindowLog(WINDOW_LOG))?;
        context.set_parameter(CParameter::EnableLongDistanceMatching(true))?;
        context.ref_prefix(base)?;
        let mut packed = Vec::with_capacity(limit);
        context.compress2(&mut packed, plain)?;
        Ok(packed)
    };
    compress().ok()
}

fn context<'a>() -> Result<CCtx<'a>, ErrorCode> {
    let mut context = CCtx::create();
    context.set_parameter(CParameter::ChecksumFlag(true))?;
    Ok(context)
}

/// `base` is empty for bytes that were compressed alone.
pub(crate) fn decompress(packed: &[u8], base: &[u8]) -> rusqlite::Result<Vec<u8>> {
    let Ok(Some(size @ ..MAX_PLAIN_BYTES)) = zstd_safe::get_frame_content_size(packed) else {
        return Err(damaged("a record has no size"));
    };
    let mut plain = Vec::new();
    plain.try_reserve_exact(size as usize).map_err(damaged)?;

    let explain = |code| damaged(zstd_safe::get_error_name(code));
    let mut context = DCtx::create();
    context.ref_prefix(base).map_err(explain)?;
    context.decompress(&mut plain, packed).map_err(explain)?;
    Ok(plain)
}
