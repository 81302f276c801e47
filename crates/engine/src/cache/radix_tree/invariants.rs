//! The invariants of the radix tree, which the tests check after every step.

use reflexd_step::{PageId, Token};

use super::nodes::Parent;
use super::{PageLease, RadixTree};

impl RadixTree {
    /// Panics unless every page is in exactly one place, and the tree agrees with `leases`. Each
    /// lease comes with its sequence's tokens.
    pub(in crate::cache) fn assert_consistent<'a>(
        &self,
        leases: impl Iterator<Item = (&'a PageLease, &'a [Token])>,
    ) {
        let mut ref_counts = vec![0; self.nodes.len()];
        let mut accounted = self.free.clone();
        for (lease, tokens) in leases {
            let mut held: Vec<Token> = Vec::new();
            for &page in &lease.pages {
                held.extend(&self.node(page).tokens);
                ref_counts[page.index()] += 1;
            }
            assert_eq!(held, tokens[..lease.len]);

            let reserved = &lease.pages[self.pages_for(lease.len)..];
            accounted.extend(reserved);
        }

        let mut num_evictable = 0;
        let mut parents: Vec<Parent> = self.roots.keys().copied().map(Parent::Root).collect();
        while let Some(parent) = parents.pop() {
            for &page in self.children(parent) {
                let node = self.node(page);
                assert_eq!(node.parent, parent);
                assert_eq!(node.ref_count, ref_counts[page.index()]);
                self.assert_node_consistent(page);

                num_evictable += usize::from(node.ref_count == 0);
                accounted.push(page);
                parents.push(Parent::Page(page));
            }
        }
        assert_eq!(num_evictable, self.evictable.len());
        assert!(self.nodes.len() <= self.capacity);

        accounted.sort();
        let all_pages: Vec<PageId> = (0..self.nodes.len() as u32).map(PageId).collect();
        assert_eq!(accounted, all_pages, "a page leaked or is in two places");
    }

    fn assert_node_consistent(&self, page: PageId) {
        let node = self.node(page);
        assert!(!node.tokens.is_empty());

        if self.is_full(page) {
            let duplicate = self.sibling_covering(page);
            assert_eq!(duplicate, None, "a full page is stored twice");
        } else {
            assert!(node.children.is_empty());
            assert!(node.ref_count <= 1);
        }

        if node.ref_count == 0 {
            assert_eq!(self.evictable.get(&node.eviction_key), Some(&page));
            for &child in &node.children {
                let child = self.node(child);
                assert_eq!(child.ref_count, 0);
                assert!(child.eviction_key < node.eviction_key);
            }
        }
    }
}
