GlobalParameters:
  DeviceList: [-1]

BenchmarkProblems:
  -
    - &linear
      OperationType: GEMM
      DataType: B
      DestDataType: s
      TransposeA: True
      TransposeB: 0
      UseBeta: False
      Batched: True
    - BenchmarkFinalParameters:
        - ProblemSizes:
          - Exact: [48, 8, 3, 32]
          - Exact: [48, 8, 1, 32, 50, 0, 40, 33]
          - Exact: {sizes: [48, 8, 3, 32], count: 4}
          - MinStride: [0, 0, 0, 0]
  -
    - {<<: *linear, DataType: F8B8, UseScaleAB: Scalar, UseBias: 1, UseBeta: True, Batched: False}
    - BenchmarkFinalParameters:
        - ProblemSizes:
          - Range: [[16, 32, 16, 96], 0, [64]]
  -
    - {OperationType: GEMM, DataType: d}
    - BenchmarkFinalParameters:
        - ProblemSizes:
          - Range: [[4, 9]]
