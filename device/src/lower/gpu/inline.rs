//! Moves elementwise work into its readers, through any views.
//!
//! A GPU waits for memory far more than for arithmetic. So a value is computed again by each reader
//! if that loads no more than the value itself would take: the backward pass recomputes an
//! activation from its input, and none of its parts is stored.

use std::collections::HashMap;

use super::draft::{Draft, Item};
use crate::{
    gpu::kernel::Level,
    lower::{Home, Tensor},
    view::View,
};

/// An op has three operands at most, so these bound the pass that it becomes.
const MAX_TERMS: usize = 48;
const MAX_LOADS: usize = 9;

/// The passes that were moved stay in the list, for any reader that could not take them.
pub fn inline(items: &mut [Item], tensors: &[Tensor], delivered: &[View]) {
    let (mut readers, mut writers) = (vec![0; tensors.len()], vec![0; tensors.len()]);
    items.iter().flat_map(Item::reads).chain(delivered).for_each(|view| readers[view.buffer] += 1);
    items.iter().flat_map(Item::writes).for_each(|view| writers[view.buffer] += 1);
    let mut recipes = HashMap::new();
    for item in items {
        let Item::Pass(draft) = item else { continue };
        let mut grown = draft.emptied();
        grown.absorb(draft, false, |grown, view, level| {
            let computed = recipes.get(&view.buffer).and_then(|recipe| follow(grown, recipe, view));
            Some(computed.unwrap_or_else(|| grown.load(view, level)))
        });
        *draft = grown;

        let ([made], None) = (&draft.writes[..], &draft.pass.geometry) else { continue };
        let Tensor { bytes, home } = &tensors[made.buffer];
        let is_whole = writers[made.buffer] == 1 && made.is_dense() && made.span() == (0..*bytes);
        let is_small = draft.pass.terms.len() <= MAX_TERMS && draft.reads.len() <= MAX_LOADS;
        let has_one_reader = readers[made.buffer] == 1 && matches!(home, Home::Scratch);
        if is_whole && is_small && (has_one_reader || is_cheap(draft, made)) {
            recipes.insert(made.buffer, draft.clone());
        }
    }
}

/// Allows for a bias or a mask beside one full-sized input, of float32 even if the value is not.
fn is_cheap(draft: &Draft, made: &View) -> bool {
    let loaded: usize = draft.reads.iter().map(|view| view.distinct() * view.dtype.size()).sum();
    loaded <= made.count() * made.dtype.size().max(4) / 4 * 5
}

/// Adds the terms that compute `view`, which shows some of what `recipe` makes.
fn follow(draft: &mut Draft, recipe: &Draft, view: &View) -> Option<usize> {
    if view.distinct() < view.count() && !recipe.reads.is_empty() {
        return None;
    }
    let first = view.offset / view.dtype.size();
    let seen = |read: &View| read.pick(first, &view.axes);
    recipe.reads.iter().try_for_each(|read| seen(read).map(drop))?;
    let load = |draft: &mut Draft, read: &View, _| Some(draft.load(&seen(read)?, Level::Element));
    Some(draft.splice(recipe, false, load)?[0].0)
}
