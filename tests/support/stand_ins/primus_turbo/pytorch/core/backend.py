import enum

BackendType = enum.Enum("BackendType", "CK HIPBLASLT AITER TRITON DEEP_EP TURBO FLYDSL")
