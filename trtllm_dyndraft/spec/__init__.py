"""Speculative decoding: drafters, draft trees and their verification."""
