use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;

#[test]
fn a_split_index_joins_again() {
    let seq = Expr::size(0, 0, 512);
    let row = Expr::index(Symbol::Loop(0), &(Expr::size(1, 0, 64) * &seq));
    assert_eq!(row.div_floor(&seq) * &seq + row.rem_floor(&seq), row);
}

#[test]
fn a_joined_index_splits_again() {
    for width in [Expr::Const(32), Expr::size(0, 0, 512), Expr::size(0, 0, 512) + 3] {
        let (outer, inner) = (Expr::index(Symbol::Loop(0), &Expr::Const(12)), Expr::index(Symbol::Loop(1), &width));
        let joined = &outer * &width + &inner;
        assert_eq!((joined.div_floor(&width), joined.rem_floor(&width)), (outer, inner));
    }
}

#[test]
fn conditions_are_settled_by_bounds_and_print_by_name() {
    let (batch, seq) = (Expr::size(0, 1, 8), Expr::size(1, 1, 16));
    assert_eq!(Condition::at_most(&seq, &Expr::Const(16)).settled(), Some(true));
    assert_eq!(Condition::at_most(&seq, &(&batch * &seq)).settled(), Some(true));
    assert_eq!(Condition::equal(&seq, &Expr::ZERO).settled(), Some(false));
    let open = Condition::at_most(&(&batch * &seq), &Expr::Const(100));
    assert_eq!((open.settled(), open.show(&["batch".into(), "seq".into()])), (None, "batch*seq <= 100".into()));
}

/// A random expression, and its value worked out with plain integers.
fn random(rng: &mut SmallRng, variables: &[(Expr, i64)], depth: u32) -> (Expr, i64) {
    if depth == 0 {
        let constant = rng.random_range(-4..=12);
        return variables.get(rng.random_range(0..6)).cloned().unwrap_or((Expr::Const(constant), constant));
    }
    let ((a, x), (b, y)) = (random(rng, variables, depth - 1), random(rng, variables, depth / 2));
    match rng.random_range(0..9) {
        0 | 1 => (a * b, x * y),
        2 => (a - b, x - y),
        3 | 4 if y > 0 => (a.div_floor(&b), x.div_euclid(y)),
        5 if y > 0 => (a.rem_floor(&b), x.rem_euclid(y)),
        6 => (a.lesser(&b), x.min(y)),
        7 => (a.greater(&b), x.max(y)),
        _ => (a + b, x + y),
    }
}

#[test]
fn simplifying_and_proving_agree_with_plain_arithmetic() {
    let mut rng = SmallRng::seed_from_u64(1);
    for _ in 0..20_000 {
        let (n, m) = (Expr::size(0, 1, 9), Expr::size(1, 0, 6));
        let sizes = [rng.random_range(1..=9), rng.random_range(0..=6)];
        let loops = [rng.random_range(0..sizes[0]), rng.random_range(0..4)];
        let (i, j) = (Expr::index(Symbol::Loop(0), &n), Expr::index(Symbol::Loop(1), &Expr::Const(4)));
        let (expr, value) = random(&mut rng, &[(n, sizes[0]), (m, sizes[1]), (i, loops[0]), (j, loops[1])], 3);

        let value_of = |symbol| match symbol {
            Symbol::Size(id) => Some(sizes[id as usize]),
            Symbol::Loop(id) | Symbol::Loaded(id) => Some(loops[id as usize]),
        };
        assert_eq!(expr.evaluate(&value_of), Some(value), "{expr}");
        assert!((expr.range().0..=expr.range().1).contains(&value), "{expr}");
        for condition in [Condition::NonNegative(expr.clone()), Condition::Zero(expr.clone())] {
            assert!(condition.settled().is_none_or(|truth| truth == condition.holds_for(value)), "{expr}");
        }
    }
}

#[test]
fn the_prover_finds_only_true_contradictions_and_bounds() {
    let (mut rng, mut proved, mut contradictions) = (SmallRng::seed_from_u64(2), 0, 0);
    let sizes = [Expr::size(0, 1, 9), Expr::size(1, 0, 6)];
    for _ in 0..1500 {
        let mut expr = || random(&mut rng, &[(sizes[0].clone(), 1), (sizes[1].clone(), 0)], 2).0;
        let (value, conditions) =
            (expr(), [Condition::NonNegative(expr()), Condition::NonZero(expr()), Condition::NonNegative(expr())]);
        // A quotient means nothing where its divisor is not positive.
        let divides_by_size =
            |expr: &Expr| expr.any_atom(&mut |atom| matches!(atom, Atom::Div(_, by) if by.range().0 < 1));
        if conditions.iter().map(Condition::expr).chain([&value]).any(divides_by_size) {
            continue;
        }
        let points = (1..=9).flat_map(|n| (0..=6).map(move |m| [n, m]));
        let solutions: Vec<_> = points.filter(|point| conditions.iter().all(|own| own.holds_at(point))).collect();
        let is_proved = Condition::contradict(&conditions);
        assert!(!is_proved || solutions.is_empty(), "{conditions:?}");
        (proved, contradictions) =
            (proved + usize::from(is_proved), contradictions + usize::from(solutions.is_empty()));
        let range = value.range_given(&conditions);
        for found in solutions.iter().map(|point| value.evaluate_at(point).unwrap()) {
            assert!(range.is_some_and(|(low, high)| (low..=high).contains(&found)), "{value} given {conditions:?}");
        }
    }
    assert!(contradictions > 100 && proved * 100 > contradictions * 95, "{proved} of {contradictions}");
}
