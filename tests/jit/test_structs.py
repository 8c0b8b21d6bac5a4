"""Structs, and kernels that are called by address."""

import copy

import numba
import numpy as np
import pytest

from paceline.jit.intrinsics import Callee
from paceline.jit.structs import FloatRows, Struct, type_of


class Table(Struct):
    rows: FloatRows
    scale: float


class Query(Struct):
    table: Table
    row: int
    negated: bool


@numba.njit
def look_up(query):
    if query.row >= len(query.table.rows):
        raise IndexError("no such row")
    value = query.table.scale * query.table.rows[query.row, -1]
    return -value if query.negated else value


def query_of(row, negated=False):
    return Query(table=Table(rows=np.float32([[1, 2], [3, 4]]), scale=-0.5), row=row, negated=negated)


def test_a_kernel_reads_nested_fields_of_every_kind():
    assert [look_up(query_of(0)), look_up(query_of(-1, negated=True))] == [-1, 2]


def test_a_copy_reads_its_own_arrays():
    query = query_of(0)
    copied = copy.deepcopy(query)
    query.table.rows[:] = 0
    assert (look_up(query), look_up(copied)) == (0, -1)


@pytest.mark.parametrize("rows", [np.zeros((2, 2)), np.zeros(2, "f4"), np.zeros((2, 4), "f4")[:, ::2]])
def test_an_array_that_a_kernel_would_misread_is_refused(rows):
    with pytest.raises(TypeError, match="rows must be"):
        Table(rows=rows, scale=1.0)


def test_a_call_by_address_returns_and_raises_as_a_direct_one():
    callee = Callee(numba.float64, type_of(Query))
    call, address = callee.call, callee.address_of(look_up)
    indirect = numba.njit(lambda address, query: call(address, (query,)))
    assert indirect(address, query_of(1)) == -2
    with pytest.raises(IndexError, match="no such row"):
        indirect(address, query_of(2))
